-- What operators do to queues. Each op has `queue`.

local batch, common, lifecycle = require('batch'), require('common'), require('lifecycle')
local Queue, waiting = require('queue'), require('waiting')

local ops = {}

-- mark: set or clear `kept` (it outlives being idle) or `paused` (nothing is handed out).
-- op: field; on.
ops.mark = {}

function ops.mark.check(op, scope, plan)
  local queue = Queue.open(scope, op.queue)
  return lifecycle.check_not_alias(queue) or lifecycle.check_to_use(queue, plan)
end

function ops.mark.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  lifecycle.enrol(queue)
  queue:set(op.field, op.on and 1 or nil)
  queue:report_filled()
  require('fair_share').wake_others(queue)
  if op.on and op.field == 'paused' then require('fair_share').alert_others(queue) end
  if not op.on then queue:tend_by(batch.now + batch.settings().idle_ms) end
end

-- Whether the fields of the queue's meta hash have the values that the node expects.
local function is_unchanged(queue, expected)
  for field, value in pairs(expected or {}) do
    if (queue:get(field) or 0) ~= value then return false end
  end
  return true
end

-- purge: drop a slice of the oldest messages of a ready list, or of the delayed set, without reading them.
-- op: priority and `to`, a bookmark not to go beyond, unless it is for the delayed set; expected, the fields of the meta
--     hash that would have changed if newer messages were among them, in which case it drops nothing.
-- Returns how many it dropped, or the name of a page that has to be fetched first.
ops.purge = {check = lifecycle.check_op}

function ops.purge.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  if not is_unchanged(queue, op.expected) then return 0 end
  waiting.make_bookmarks_exact(queue)
  local list = op.priority and waiting.list_for(queue, op.priority)
  local count
  if list then
    count = math.min(op.to - (queue:get(list.shift) or 0), list.length, 16 * batch.SLICE_ITEMS)
  else
    count = math.min(redis.call('ZCARD', queue.delayed), 4 * batch.SLICE_ITEMS)
  end
  if count <= 0 then return 0 end
  count = waiting.drop(queue, list, count)
  if type(count) == 'string' then return count end
  queue:count('dropped', count)
  queue:count('unclaimed', count)
  return count
end

-- not_overwritten: find the messages with replace ids that have not taken the place of another lately.
-- op: messages, each the digest of its replace id and its message id; replaced, the queue's counter at the time from which
--     that matters.
-- Returns their message ids.
ops.not_overwritten = {}

function ops.not_overwritten.run(op, scope)
  local queue, ids = Queue.open(scope, op.queue), {}
  for _, message in ipairs(op.messages) do
    local entry = require('replace_ids').entry_of(queue, unpack(message))
    if entry and (entry.overwritten or 0) <= op.replaced then ids[#ids + 1] = entry.id end
  end
  return ids
end

-- skip: move a group's place in its stream on, unless it is further already.
-- op: after, the id after which it is to read.
ops.skip = {check = lifecycle.check_op}

function ops.skip.run(op, scope)
  local queue, streams = Queue.open(scope, op.queue), require('streams')
  local stream, read = streams.key(queue), streams.place_of(queue)
  if read and read ~= op.after and redis.call('XRANGE', stream, '(' .. read, op.after, 'COUNT', 1)[1] then
    batch.write('XGROUP', 'SETID', stream, queue.policy.group, op.after)
  end
end

-- delete: remove a queue, its bindings and what it holds; or a stream, or a group and its place.
-- op: expected, fields of the meta hash.
-- Returns 0, having done nothing, if one of those has changed, or it has consumers, or is a stream with groups.
ops.delete = {check = lifecycle.check_op}

function ops.delete.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  if redis.call('EXISTS', queue.holders) == 1 or not is_unchanged(queue, op.expected) then return 0 end
  local stream = queue.policy.stream and require('streams').key(queue)
  if stream and redis.call('TYPE', stream).ok == 'stream' then
    if queue.policy.group then
      batch.write('XGROUP', 'DESTROY', stream, queue.policy.group)
    elseif #redis.call('XINFO', 'GROUPS', stream) > 0 then
      return 0
    else
      batch.write('UNLINK', stream)
    end
  end
  require('home').save_routes(queue:tag(), {})
  require('eras').finish(queue)
  lifecycle.delete(queue)
  return 1
end

-- relocate: take chosen messages out of a ready list or the delayed set, if they are still there, and
-- move them or drop them.
-- op: window (see picks.lua); or else delayed, a list of picks with `due` and `sequence`.
--     A pick has `to`, a queue, unless it is to be dropped, and `item`, a payload's place, if it changes.
--     One with `delay` (ms) stays in the queue, and waits that long from now.
-- It stops at one for which a queue has no room, and returns a Relocated.
ops.relocate = {check = lifecycle.check_op}

-- Returns a reason not to move an item. The node has a far queue's checks made in that queue's slot.
local function check_move(origin, item, is_new_to_redis, to, scope)
  local one_item = {first = 1, last = 1, moved_from = origin}
  local refusal = type(to) == 'number' and require('admission').check(Queue.open(scope, to), {item}, one_item, {})
  if refusal then return refusal end
  if is_new_to_redis and require('memory').is_nearly_full() then
    return CODE.FULL .. 'Redis is full (maxmemory), and what has been moved could not be paged out again'
  end
end

function ops.relocate.run(op, scope)
  local admission, delayed, envelope = require('admission'), require('delayed'), require('envelope')
  local queue, count, refusal = Queue.open(scope, op.queue), 0, false

  local function send_on(item, pick)
    if pick.to then
      local original, was_stub = item, envelope.is_stub(item)
      if pick.item then item = scope.args[pick.item] end
      local comes_from_the_page_store = queue.numbers.sealed or was_stub and not envelope.is_stub(item)
      refusal = check_move(queue, item, comes_from_the_page_store, pick.to, scope)
      if refusal then return nil end
      if queue.traced then require('trace').note_moved(queue, original, scope, pick.to) end
      admission.pass_on(scope, pick.to, item, {is_metered = queue:get('metered')})
    elseif queue.traced then
      require('trace').note(queue, WHAT.DROPPED, item, 'it was removed')
    end
    queue:count(pick.to and 'moved' or 'dropped', 1)
    queue:count('unclaimed', 1)
    count = count + 1
    return true
  end

  if op.window then require('picks')(queue, op.window, send_on) end
  for _, pick in ipairs(op.delayed or {}) do
    local member = delayed.at(queue, delayed.index_of(queue, pick.due, pick.sequence))
    local sequence, item = delayed.split(member or '')
    if sequence == pick.sequence then
      if not (pick.delay or send_on(item, pick)) then break end
      waiting.undelay(queue, member)
      if pick.delay then waiting.delay(queue, item, common.after(pick.delay)) end
    end
  end
  return RECORD.Relocated{taken = count, refusal = refusal}
end

-- begin_cancelling: keep a scheduled job from firing (see cancelling.lua).
-- op: job, its id as an escaped header value; lifetime (ms), in case the node never ends it.
ops.begin_cancelling = {}

function ops.begin_cancelling.run(op, scope)
  batch.write('SET', require('cancelling').key(Queue.open(scope, op.queue), op.job), 0, 'NX', 'PX', op.lifetime)
end

-- end_cancelling: let jobs with that id fire again.
-- op: job.
-- Returns 1 if any was dropped meanwhile.
ops.end_cancelling = {}

function ops.end_cancelling.run(op, scope)
  local key = require('cancelling').key(Queue.open(scope, op.queue), op.job)
  local dropped = redis.call('GET', key)
  batch.write('UNLINK', key)
  return tonumber(dropped)
end

return ops
