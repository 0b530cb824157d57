-- The end of the commit script: runs a batch.
--
-- A batch is a list of units, each {lane, ops, cleanup}. A unit is all or nothing. Once one is
-- refused, later units of its lane are skipped, unless they are clean-up.
--
-- The lease's serial number rises with each batch that changes anything, and a batch runs only if
-- it names the current one. That fences a node whose lease has lapsed, a batch that arrives after
-- the node gave up on it, and a node that remembers more than Redis does.
--
-- Returns {"ok", serial, outcomes, news}. Having done nothing, it returns {"fenced"}, or
-- {"stale", news} if the batch was routed by bindings that have changed. A unit's outcome is
-- the list of its ops' results, or the reason for which it was refused, or 0 if it was skipped.

if read('HEXISTS', keys.nodes, batch.lease) == 0
  or tonumber(read('HGET', keys.lease, 'serial')) ~= batch.serial then
  return {'fenced'}
end
if batch.routed and bindings.report_changes() then return {'stale', news} end

local outcomes, stopped = {}, {}
for i, unit in ipairs(batch.units) do
  if stopped[unit.lane] and not unit.cleanup then
    outcomes[i] = 0
  else
    batch.lane = unit.lane
    outcomes[i] = attempt(check_and_run, unit.ops)
    stopped[unit.lane] = stopped[unit.lane] or type(outcomes[i]) == 'string'
  end
end

arrivals.store_all()
bindings.report_changes()
local serial = changed and not batch.resigned and redis.call('HINCRBY', keys.lease, 'serial', 1) or batch.serial
return {'ok', serial, outcomes, news}
