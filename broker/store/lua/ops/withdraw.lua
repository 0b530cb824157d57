-- The ops that remove messages by their replace ids, with nothing to take their places, and find those that are to go.

local envelope, lifecycle, Queue = require('envelope'), require('lifecycle'), require('queue')
local replace_ids, replacing = require('replace_ids'), require('replacing')

local ops = {}

-- withdraw: remove the waiting messages that have these replace ids, and keep any that consumers hold from coming back.
-- op: queue; first and last, the places of the *probes*, which are envelopes that have little more than a replace id;
--     cause, "cancelled" or "replaced";
--     only_scheduled, to leave all but a message that is delayed and has never been delivered;
--     spares_newer, to leave a message that was sent after its probe. On a Cluster, two SENDs that each withdraw the other's
--     message can reach two slots in opposite orders, and one of them has to stay.
-- Returns Withdrawn.
ops.withdraw = {check = lifecycle.check_op}

local function is_newer(entry, probe)
  local own = envelope.fields(probe)
  return entry.sent > own.enqueued or entry.sent == own.enqueued and entry.id > own.id
end

-- Returns whether it has removed a message.
local function remove(queue, probe, op)
  local entry = replace_ids.find(queue, probe)
  if not entry or op.spares_newer and is_newer(entry, probe) then return false end
  local found = replacing.locate(queue, entry)
  if op.only_scheduled and not (found and found.member and not envelope.was_delivered(found.item)) then return false end
  replace_ids.forget(queue, probe)
  if found then replacing.remove(queue, entry, found, op.cause) end
  return found ~= nil
end

function ops.withdraw.run(op, scope)
  local queue, removed, held = Queue.open(scope, op.queue), 0, 0
  for i = op.first, op.last do
    if remove(queue, scope.args[i], op) then removed = removed + 1 end
    if not op.only_scheduled then
      local count, wanted = replace_ids.supersede(queue, scope.args[i], op.cause == 'cancelled')
      -- A job that a node holds is as good as removed, since it may no longer fire.
      if queue.policy.system then removed = removed + wanted else held = held + count end
    end
  end
  if removed > 0 and not queue.policy.system then -- A message may have been holding up its group.
    queue:report_filled()
    require('fair_share').wake_others(queue)
  end
  return RECORD.Withdrawn{removed = removed, held = held}
end

-- superseded: find the pending messages that have been replaced or cancelled, and so will not be delivered again.
-- op: queue; digests, of their replace ids.
-- Returns their message ids.
ops.superseded = {}

function ops.superseded.run(op, scope)
  local queue, ids = Queue.open(scope, op.queue), {}
  for _, digest in ipairs(op.digests) do
    for id, mark in pairs(replace_ids.held_under(queue, digest)) do
      if mark then ids[#ids + 1] = id end
    end
  end
  return ids
end

return ops
