-- lock: take a name for a connection, if no other has it. Safe to run twice.
-- op: name; connection.
-- Returns 1 if the connection has it.

steps.lock = {}

-- A lapsed lease keeps its names until the janitor has given back its messages, which a successor
-- would otherwise overtake.
local function is_another_connections(op)
  local lease, connection = string.match(read('HGET', keys.locks, op.name) or '', '^(%S+) (.*)')
  if not lease or connection == op.connection then return false end
  for _, lapsed in ipairs(read('SMEMBERS', keys.lapsed)) do
    if lapsed == lease then return true end
  end
  return locks.owner(op.name)
end

function steps.lock.run(op)
  if is_another_connections(op) then return 0 end
  write('HSET', keys.lease, 'lock:' .. op.name, 1)
  write('HSET', keys.locks, op.name, batch.lease .. ' ' .. op.connection)
  return 1
end

-- unlock: free a name, if its owner begins with `owner`: a lease, or a lease and a connection.
-- op: name; owner.

steps.unlock = {}

function steps.unlock.run(op)
  local owner = (read('HGET', keys.locks, op.name) or '') .. ' '
  if string.sub(owner, 1, #op.owner + 1) == op.owner .. ' ' then
    write('HDEL', keys.locks, op.name)
    write('HDEL', keys.lease, 'lock:' .. op.name)
  end
end

local IN_USE = 'the durable subscription is in use by another consumer, so it cannot be changed or removed'

local function differs(old, new)
  for pattern, route in pairs(old) do
    if new[pattern] ~= route then return true end
  end
  for pattern in pairs(new) do
    if not old[pattern] then return true end
  end
  return false
end

-- `op.user` is false if the broker has no users.
local function check_owner(queue, op)
  local owner = op.user and not op.admin and read('HGET', queue.meta, 'owner')
  return owner and owner ~= op.user and 'the durable subscription belongs to another user'
end

local function starts_afresh(queue, op)
  local old = bindings.routes(queue.tag)
  return op.sole and next(old) and differs(old, op.routes)
end

-- bind: have a queue take copies of topics.
-- op: queue; routes, by topic pattern; sole, if they replace its others, emptying it if they differ;
--     user and admin, for a durable subscription.
-- Returns 1 if the queue had no routes, or was emptied.

steps.bind = {}

function steps.bind.check(op, plan)
  local queue = Queue.open(op.queue)
  return queue:check() or check_owner(queue, op) or queue:check_new(plan)
    or starts_afresh(queue, op) and read('EXISTS', queue.holders) == 1 and IN_USE
end

function steps.bind.run(op)
  local queue = Queue.open(op.queue)
  local old, routes = bindings.routes(queue.tag), bindings.routes(queue.tag)
  local afresh = starts_afresh(queue, op)
  if afresh then
    queue:delete()
    routes = {}
  end
  for pattern, route in pairs(op.routes) do
    routes[pattern] = route
  end
  queue:enrol()
  if op.user then write('HSETNX', queue.meta, 'owner', op.user) end
  -- Away from home, the letter of an earlier try may still be on its way, and this one must outwait it.
  if batch.home or differs(old, routes) then
    write('HSET', queue.meta, 'bound', 1)
    bindings.save(queue.tag, routes, true)
  end
  return (afresh or not next(old)) and 1 or 0
end

-- unbind: remove a queue's routes, and the queue.
-- op: queue; user and admin.

steps.unbind = {}

function steps.unbind.check(op)
  local queue = Queue.open(op.queue)
  return queue:check() or check_owner(queue, op) or read('EXISTS', queue.holders) == 1 and IN_USE
end

function steps.unbind.run(op)
  local queue = Queue.open(op.queue)
  bindings.save(queue.tag, {})
  queue:delete()
end

-- listen: say which advisories a node's subscribers want, so that others are not made at all.
-- op: lease; routes, which may be none.

steps.listen = {}

function steps.listen.run(op)
  if op.lease == batch.lease then
    if next(op.routes) then write('HSET', keys.lease, 'listens', 1) else write('HDEL', keys.lease, 'listens') end
  end
  bindings.save('~listener/' .. op.lease, op.routes)
end
