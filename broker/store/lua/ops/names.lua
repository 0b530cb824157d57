-- The ops on names: locks, the owners of client ids, and bindings.

local batch, bindings, home = require('batch'), require('bindings'), require('home')
local lifecycle, locks, owners, Queue = require('lifecycle'), require('locks'), require('owners'), require('queue')

local call, write, own_lease = redis.call, batch.write, batch.request.lease
local ops = {}

-- lock: take a name for a connection, if no other has it. Safe to run twice.
-- op: name; connection.
-- Returns 1 if the connection has it.
ops.lock = {}

-- A lapsed lease keeps its names until the janitor has given back its messages, which a successor
-- would otherwise overtake.
local function is_another_connections(op)
  local lease, connection = string.match(call('HGET', KEYS[KEY.LOCKS], op.name) or '', '^(%S+) (.*)')
  if not lease or connection == op.connection then return false end
  for _, lapsed in ipairs(call('SMEMBERS', KEYS[KEY.LAPSED])) do
    if lapsed == lease then return true end
  end
  return locks.owner(op.name)
end

function ops.lock.run(op)
  if is_another_connections(op) then return 0 end
  write('HSET', KEYS[KEY.LEASE], 'lock:' .. op.name, 1)
  write('HSET', KEYS[KEY.LOCKS], op.name, own_lease .. ' ' .. op.connection)
  return 1
end

-- unlock: free a name, if its owner begins with `owner`: a lease, or a lease and a connection.
-- op: name; owner.
ops.unlock = {}

function ops.unlock.run(op)
  local owner = (call('HGET', KEYS[KEY.LOCKS], op.name) or '') .. ' '
  if string.sub(owner, 1, #op.owner + 1) == op.owner .. ' ' then
    write('HDEL', KEYS[KEY.LOCKS], op.name)
    write('HDEL', KEYS[KEY.LEASE], 'lock:' .. op.name)
  end
end

local CLIENT_ID_KEPT_MS, MOST_CLIENT_IDS = 30 * 86400000, 1000

-- own_client_id: make a client id a user's, unless it is another's. It stays so until it has not been used for a month, or
-- is no longer among the user's latest. Safe to run twice.
-- op: key, the id's; owner; listed_in, the key of that owner's ids; instead_of, an owner who has to give way.
-- Returns its owner.
ops.own_client_id = {}

function ops.own_client_id.run(op, scope)
  local key, ids = scope.keys[op.key], scope.keys[op.listed_in]
  local owner = call('GET', key)
  if owner and owner ~= op.owner and owner ~= op.instead_of then return owner end
  write('SET', key, op.owner, 'PX', CLIENT_ID_KEPT_MS)
  write('ZADD', ids, batch.now, key)
  write('PEXPIREAT', ids, batch.now + CLIENT_ID_KEPT_MS)
  for _, oldest in ipairs(call('ZRANGE', ids, 0, -1 - MOST_CLIENT_IDS)) do
    write('ZREM', ids, oldest)
    if call('GET', oldest) == op.owner then write('UNLINK', oldest) end
  end
  return op.owner
end

local function check_unused(queue)
  if call('EXISTS', queue.holders) == 0 then return nil end
  return CODE.IN_USE .. 'the durable subscription is in use by another consumer, so it cannot be changed or removed'
end

local function differs(old, new)
  for pattern, route in pairs(old) do
    if new[pattern] ~= route then return true end
  end
  for pattern in pairs(new) do
    if not old[pattern] then return true end
  end
  return false
end

-- Returns a pattern as clients spell it, which for an exchange is the same whatever type that had when it was bound.
local function as_spelt(pattern)
  return (string.gsub(pattern, '^exchange%-%a+/', 'exchange/'))
end

local function by_spelling(routes)
  local spelt = {}
  for pattern, route in pairs(routes) do
    spelt[as_spelt(pattern)] = route
  end
  return spelt
end

local function starts_afresh(queue, op)
  local old = bindings.routes(queue:tag())
  return op.sole and next(old) and differs(by_spelling(old), by_spelling(op.routes))
end

-- bind: have a queue take copies of topics.
-- op: queue; routes, by topic pattern, or none to join a queue that has some; sole, if they replace its others,
--     emptying it if they differ; keeps_backlog, to be refused instead; maker (see owners.lua).
-- Returns 1 if the queue is new, or has been emptied.
ops.bind = {}

function ops.bind.check(op, scope, plan)
  local queue = Queue.open(scope, op.queue)
  local refusal = lifecycle.check_to_use(queue, plan) or owners.check(queue, op.maker, not queue:get('bound'), plan)
  if refusal then return refusal end
  if not (next(op.routes) or next(bindings.routes(queue:tag()))) then
    return CODE.CONFLICT .. 'the durable subscription has just been removed'
  end
  if not starts_afresh(queue, op) then return end
  if op.keeps_backlog then
    return CODE.CONFLICT .. 'the durable subscription has another topic, selector or no-local, so its backlog would be lost'
  end
  return check_unused(queue)
end

function ops.bind.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  local old, routes = bindings.routes(queue:tag()), bindings.routes(queue:tag())
  local afresh = starts_afresh(queue, op)
  if afresh then
    lifecycle.delete(queue)
    routes = {}
  end
  local renewed = by_spelling(op.routes)
  for pattern in pairs(routes) do
    if renewed[as_spelt(pattern)] then routes[pattern] = nil end
  end
  for pattern, route in pairs(op.routes) do
    routes[pattern] = route
  end
  lifecycle.enrol(queue)
  owners.note(queue, op.maker, not queue:get('bound'))
  -- Away from home, the outbox entry of an earlier try may still be on its way, and this one must outwait it.
  if batch.settings().home or differs(old, routes) then
    queue:set('bound', 1)
    home.save_routes(queue:tag(), routes, true)
  end
  local is_new = not next(old) and require('waiting').length(queue) == 0
  return (afresh or is_new) and 1 or 0
end

-- unbind: remove a queue's routes, and the queue.
-- op: queue; maker.
ops.unbind = {}

function ops.unbind.check(op, scope)
  local queue = Queue.open(scope, op.queue)
  return lifecycle.check(queue) or owners.check(queue, op.maker, false) or check_unused(queue)
end

function ops.unbind.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  home.save_routes(queue:tag(), {})
  lifecycle.delete(queue)
end

-- unroute: remove some of a plain queue's routes. The queue stays. Safe to run twice.
-- op: queue; patterns.
ops.unroute = {check = lifecycle.check_op}

function ops.unroute.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  local routes = bindings.routes(queue:tag())
  for _, pattern in ipairs(op.patterns) do
    routes[pattern] = nil
  end
  home.save_routes(queue:tag(), routes, true)
  if next(routes) or not queue:get('bound') then return end
  queue:set('bound', nil)
  queue:tend_by(batch.now)
end

-- listen: say which advisories a node's subscribers want, so that others are not made at all.
-- op: lease; routes, which may be none.
ops.listen = {}

function ops.listen.run(op)
  if op.lease == own_lease then
    if next(op.routes) then write('HSET', KEYS[KEY.LEASE], 'listens', 1) else write('HDEL', KEYS[KEY.LEASE], 'listens') end
  end
  home.save_routes('~listener/' .. op.lease, op.routes)
end

return ops
