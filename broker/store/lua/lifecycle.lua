-- A queue's life from creation to deletion, and whether its keys are fit to use.

local batch, common, home = require('batch'), require('common'), require('home')
local Queue, waiting = require('queue'), require('waiting')

local call, write, wrong_type = redis.call, batch.write, common.wrong_type
local lifecycle = {}

local function find_misuse(queue)
  if queue.is_damaged then return wrong_type(queue.meta, 'hash') end
  local _, misused_list = waiting.length(queue)
  if misused_list then return wrong_type(misused_list, 'list') end
  return wrong_type(queue.delayed, 'zset') or wrong_type(queue.holders, 'hash') or wrong_type(queue.demand, 'hash')
    or home.check_indexes()
end

-- Returns a reason to refuse if another program has misused one of the queue's keys, or those of the queue that takes its
-- overflow.
function lifecycle.check(queue)
  if queue.problem ~= nil then return queue.problem end
  queue.problem = find_misuse(queue) or false
  if not queue.problem and queue.policy.overflow_rule then
    queue.problem = lifecycle.check_op(queue.policy.overflow_rule, queue.scope) or false
  end
  return queue.problem
end

-- The check of an op, or a dead-letter rule, that needs only its `queue` to be sound, if that is in this slot.
function lifecycle.check_op(op, scope)
  return type(op.queue) == 'number' and lifecycle.check(Queue.open(scope, op.queue))
end

function lifecycle.exists(queue)
  return queue:get('created') or call('EXISTS', queue.meta, queue.ready) > 0
end

-- As `check`, and also refuses a new queue if there are too many.
function lifecycle.check_to_use(queue, plan)
  if lifecycle.check(queue) then return queue.problem end
  if queue.policy.system or lifecycle.exists(queue) then return end
  plan.new_queues = plan.new_queues or {count = 0}
  if plan.new_queues[queue] then return end
  plan.new_queues[queue], plan.new_queues.count = true, plan.new_queues.count + 1
  local most = batch.settings().max_queues
  if home.count_queues() + plan.new_queues.count > most then
    return CODE.FULL .. 'the broker has its limit of ' .. most .. ' queues (max_queues)'
  end
end

function lifecycle.is_stream(queue)
  return queue.policy.stream ~= nil and not queue.policy.group
end

-- Returns a reason to refuse what only a real queue can do, if the name stands for a stream.
function lifecycle.check_not_alias(queue)
  if not queue.policy.is_alias then return end
  local stream = Queue.open(queue.scope, queue.policy.stands_for)
  return CODE.CONFLICT .. queue:name() .. ' stands for ' .. stream:name() .. ', and is not a queue'
end

-- Lists the queue at home, or with `totals` takes it off the list.
function lifecycle.index(queue, totals)
  home.apply({op = 'index', tag = queue:tag(), stream = lifecycle.is_stream(queue), totals = totals})
end

-- Lists the queue in the index if it is new. A virtual topic's queue collects from then on.
function lifecycle.enrol(queue)
  if queue.policy.is_alias then return end
  if queue.policy.routes and not queue:get('bound') then
    queue:set('bound', 1)
    home.save_routes(queue:tag(), queue.policy.routes, true)
  end
  if queue:get('created') then return end
  queue:set('created', batch.now)
  lifecycle.index(queue)
  batch.report(EVENT.Created{tag = queue:tag()})
  if queue.policy.expire_after_ms then queue:tend_by(batch.now + queue.policy.expire_after_ms) end
end

-- Deletes a queue, which must have no holders. Its counters, and whatever it still holds, go to the broker's totals.
function lifecycle.delete(queue)
  local left = waiting.count(queue)
  if left > 0 then
    if queue.traced then require('trace').note_purged(queue) end
    queue:count('dropped', left)
    require('eras').finish(queue)
  end
  local totals, created = {}, queue:get('created')
  for _, counter in ipairs(queue.policy.system and {} or META.TOTALS) do
    totals[counter] = queue:get(counter) and common.integer(queue:get(counter))
  end
  if created or next(totals) or not batch.settings().home then lifecycle.index(queue, totals) end
  if created then batch.report(EVENT.Deleted{tag = queue:tag()}) end
  waiting.drop_all(queue)
  require('meters').clear(queue)
  write('UNLINK', queue.meta, queue.groups)
  write('ZREM', KEYS[KEY.DUE], queue:tag())
  for field in pairs(queue.numbers) do
    queue.numbers[field] = false
  end
  queue.counted, queue.tended_by, queue.deleted = {}, nil, true
  if queue.policy.version then require('definition').report(queue) end
  if queue.policy.has_alias then
    local alias = Queue.open(queue.scope, queue.policy.alias)
    write('HDEL', alias.meta, 'definition', 'version')
    require('definition').report(alias)
    alias:tend_by(batch.now)
  end
end

return lifecycle
