-- Keeps a unit that stores one payload many times from holding up Redis. Past a slice of copies, its `publish` ops are
-- put off: they go to the slot's own outbox, as `copy` ops. They have passed their checks, and their room is reserved.
--
-- Their payloads are stored once, in a list that begins with the number of entries that still need it.

local admission, batch, outbox = require('admission'), require('batch'), require('outbox')

local call, write = redis.call, batch.write
local copies, lane, made, read = {}, {}, 0, {}

local function size_of(items, op)
  local size = 0
  for i = op.first, op.last do
    size = size + #items[i]
  end
  return size
end

local function key_of(id)
  return outbox.key('items:' .. id)
end

-- Returns where a span's payloads are in the lane's list, and counts one more use of that.
local function share(items, op, span)
  if not lane.id then
    made = made + 1
    lane.id, lane.places, lane.uses = string.format('%s.%d.%d', batch.request.lease, batch.request.serial, made), {}, 0
    write('RPUSH', key_of(lane.id), 0)
  end
  local key = key_of(lane.id)
  if not lane.places[span] then
    lane.places[span] = call('LLEN', key)
    for i = op.first, op.last do
      write('RPUSH', key, items[i])
      require('stubs').count(nil, items[i], 1)
    end
  end
  lane.uses = lane.uses + 1
  write('LSET', key, 0, lane.uses)
  return lane.places[span]
end

-- Returns true if the `publish` op has been put off. Once one has, so are its lane's later ones, to keep their order.
function copies.put_off(queue, items, op)
  if lane.number ~= batch.lane then lane = {number = batch.lane, sizes = {}, copied = 0} end
  local span = tostring(items) .. ' ' .. op.first .. ' ' .. op.last
  lane.copied = lane.copied + (lane.sizes[span] or 0)
  lane.sizes[span] = lane.sizes[span] or size_of(items, op)
  if lane.copied <= 2 * batch.SLICE_BYTES then return false end

  local plan = {room = {memory = lane.sizes[span]}}
  admission.check_limits(queue, items, op, plan) -- The op has passed already. This only works out the room that it needs.
  local from = share(items, op, span)
  local copy = {
    op = 'copy', queue = batch.settings().slot .. ' ' .. queue:tag(), room = require('reservations').reserve(plan),
    list = lane.id, from = from, count = op.last - op.first + 1, bound = op.bound, replaces = op.replaces,
    keeps_turn = op.keeps_turn,
    charges = op.charges, delay = op.delay and string.format('%d', op.delay), at = op.at and string.format('%d', op.at),
  }
  outbox.add_for_queue(copy, {''}, 1, 1, true)
  return true
end

-- Stores a copy that was put off.
function copies.store(queue, copy)
  local key, name = key_of(copy.list), copy.list .. ' ' .. copy.from
  read[name] = read[name] or call('LRANGE', key, copy.from, copy.from + copy.count - 1)
  local uses = tonumber(call('LINDEX', key, 0)) - 1
  if uses > 0 then
    write('LSET', key, 0, uses)
  else
    local may_have_stubs = call('EXISTS', batch.slot_key('bundles')) == 1
    if may_have_stubs then require('stubs').count_each(nil, call('LRANGE', key, 1, -1), -1) end
    write('UNLINK', key)
  end
  require('reservations').give_back(copy.room)
  local op = {first = 1, last = copy.count, bound = copy.bound, replaces = copy.replaces, charges = copy.charges}
  op.delay, op.at, op.keeps_turn = tonumber(copy.delay), tonumber(copy.at), copy.keeps_turn
  admission.publish(queue, read[name], op)
end

return copies
