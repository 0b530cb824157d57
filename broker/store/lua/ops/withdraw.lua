-- The ops that remove messages by their replace ids, with nothing to take their places, and find those that are to go.

local batch, envelope = require('batch'), require('envelope')
local lifecycle, Queue = require('lifecycle'), require('queue')
local replace_ids, replacing = require('replace_ids'), require('replacing')

local ops = {}

-- withdraw: remove the waiting messages that have these replace ids, and keep any that consumers hold from coming back.
-- op: queue; first and last, the places of the *probes*, which are envelopes that have little more than a replace id;
--     cause, "cancelled" or "replaced";
--     only_scheduled, to leave all but a message that is delayed and has never been delivered;
--     spares_newer, to leave a message that was sent after its probe. On a Cluster, two SENDs that each withdraw the other's
--     message can reach two slots in opposite orders, and one of them has to stay.
-- Returns Withdrawn.
ops.withdraw = {}

-- A cancel is refused if it could remove only some of the messages that it names.
function ops.withdraw.check(op, scope)
  local refusal = lifecycle.check_op(op, scope)
  if refusal or op.cause ~= 'cancelled' then return refusal end
  local queue, most = Queue.open(scope, op.queue), replace_ids.MOST_AT_ONCE
  for i = op.first, op.last do
    if replace_ids.are_too_many(queue, scope.args[i]) then
      return CODE.BAD_FRAME .. queue:name() .. ' has more than ' .. most .. ' messages with that key, which is too many to '
        .. 'cancel; an operator can remove them with a selector'
    end
  end
end

local function is_newer(entry, probe)
  local own = envelope.fields(probe)
  return entry.sent > own.enqueued or entry.sent == own.enqueued and entry.id > own.id
end

local function is_scheduled(found)
  return found and found.member and not envelope.was_delivered(found.item)
end

-- Returns whether it has removed any message.
local function remove(queue, probe, op)
  local entries, has_removed = replace_ids.find_all(queue, probe, replace_ids.MOST_AT_ONCE), false
  if entries[2] then batch.ends_turn = true end
  for _, entry in ipairs(entries) do
    local found = replacing.locate(queue, entry)
    local is_spared = op.spares_newer and is_newer(entry, probe) or op.only_scheduled and not is_scheduled(found)
    if not is_spared then
      replacing.remove(queue, probe, entry, found, op.cause)
      has_removed = has_removed or found ~= nil
    end
  end
  return has_removed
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
