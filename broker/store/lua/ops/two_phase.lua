-- The ops of a two-phase commit across the slots of a cluster. two_phase.py has the protocol.
--
-- A *prepared part* is one slot's share, stored as the arguments of a batch of its own. Its JSON has keys,
-- policies, units (each with its step's number where a batch's has its `lane`), and notes, which are fields for the record
-- of the lease that prepared it; and has_stubs, if some of its payloads may be stubs.
-- A *decision* is "<cutoff> <slots>" in the deciding lease's record: the units before the
-- cutoff count. The cutoff is followed by a comma and the number of each guard that has found a repeat.

local batch, common, units = require('batch'), require('common'), require('units')

local call, write = redis.call, batch.write
local ops = {}

local function open(arguments)
  local part = cjson.decode(arguments[1])
  return part, {keys = part.keys, args = arguments, policies = part.policies, traced = part.traced}
end

-- Adds a part's notes to the record of the lease that prepared it, or with a sign of -1 removes them.
-- An empty note is a pin. Those are counted, since several parts may have one on the same pending list.
local function note(part, sign)
  local record = part.keys[KEY.LEASE]
  for field, value in pairs(part.notes) do
    if value == '' then
      local count = (tonumber(call('HGET', record, field)) or 0) + sign -- Format 1 did not count its pins.
      if count > 0 then write('HSET', record, field, count) else write('HDEL', record, field) end
    elseif sign > 0 then
      write('HSET', record, field, value)
    else
      write('HDEL', record, field)
    end
  end
end

-- Counts the stubs among a part's arguments as being in transit, or with a sign of -1 counts them off.
local function count_stubs(part, arguments, sign)
  if part.has_stubs then require('stubs').count_each(nil, arguments, sign) end
end

-- prepare: check a part, and store it unless none of it can count. The room that it needs in queues
-- with caps is reserved, and noted after its arguments.
-- op: key; first and last, the places of the part's arguments.
-- Returns Prepared.
ops.prepare = {}

function ops.prepare.run(op, scope)
  local arguments, plan, refused_at, reason = {}, {doubts = {}}, nil, nil
  for i = op.first, op.last do
    arguments[#arguments + 1] = scope.args[i]
  end
  local part, own_scope = open(arguments)
  for i, unit in ipairs(part.units) do
    reason = batch.attempt(units.check, unit.ops, own_scope, plan)
    if reason and i == 1 then return RECORD.Prepared{refused_at = unit.lane, reason = reason, doubts = {}} end
    if reason then
      refused_at = unit.lane
      break
    end
  end
  arguments[#arguments + 1] = cjson.encode(require('reservations').reserve(plan))
  for from = 1, #arguments, 4000 do -- `unpack` fails at 8,000 values.
    write('RPUSH', scope.keys[op.key], unpack(arguments, from, math.min(#arguments, from + 3999)))
  end
  note(part, 1)
  count_stubs(part, arguments, 1)
  return RECORD.Prepared{refused_at = refused_at, reason = reason, doubts = plan.doubts}
end

-- if_new: as part of a prepared part, run some ops unless the decision says that their guard has found a repeat. A repeat
-- needs no room, so a reason to refuse them is only a doubt, which the guard settles.
-- op: guard; ops.
ops.if_new = {}

function ops.if_new.check(op, scope, plan)
  local doubt = units.check(op.ops, scope, plan)
  if doubt then plan.doubts[#plan.doubts + 1], plan.doubts[#plan.doubts + 2] = op.guard, doubt end
end

function ops.if_new.run(op, scope)
  if not scope.is_skipped[op.guard] then units.run(op.ops, scope) end
end

-- vet: make the checks of ops that will come through an outbox.
-- op: ops.
ops.vet = {run = function() end}

function ops.vet.check(op, scope, plan)
  return units.check(op.ops, scope, plan)
end

-- decide: run this slot's units up to the first that is refused, and record the decision.
-- op: field, the decision's; lease, under which the parts expect it; slots; cutoff, as the other slots
--     allow; units, each {number, ops}.
-- Returns each unit's outcome, up to and including a refusal.
ops.decide = {}

function ops.decide.check(op)
  if op.lease ~= batch.request.lease or call('HEXISTS', KEYS[KEY.LEASE], op.field) == 1 then
    return CODE.UNAVAILABLE .. 'the broker lost its place in Redis, so the frame was not applied'
  end
end

function ops.decide.run(op, scope)
  local outcomes, cutoff = {}, op.cutoff
  batch.deciding, batch.skipped = op.field .. ' ' .. op.lease, {}
  for i, unit in ipairs(op.units) do
    outcomes[i] = units.attempt(unit.ops, scope)
    if type(outcomes[i]) == 'string' then
      cutoff = unit.number
      break
    end
  end
  table.insert(batch.skipped, 1, cutoff)
  write('HSET', KEYS[KEY.LEASE], op.field, table.concat(batch.skipped, ',') .. ' ' .. op.slots)
  return outcomes
end

-- decision: read one. If there is none yet, there never will be one but "0".
-- op: field; lease and lease_key, the deciding lease's.
-- Returns its first word.
ops.decision = {}

function ops.decision.run(op, scope)
  local record = scope.keys[op.lease_key]
  if call('HEXISTS', KEYS[KEY.NODES], op.lease) == 1 then write('HSETNX', record, op.field, '0 ') end
  batch.changed = true -- The replicas must have it before anyone acts on it.
  return string.match(call('HGET', record, op.field) or '0', '^%S+')
end

-- finish: run the units of a stored part that count, and remove it. Any node may.
-- op: key; cutoff; skipped, the guards that have found a repeat.
-- Returns their outcomes, or 0 if there is no such part.
ops.finish = {}

function ops.finish.run(op, scope)
  local arguments, outcomes = call('LRANGE', scope.keys[op.key], 0, -1), {}
  write('UNLINK', scope.keys[op.key])
  if #arguments == 0 then return 0 end
  local part, own_scope = open(arguments)
  own_scope.is_skipped = {}
  for _, guard in ipairs(op.skipped) do
    own_scope.is_skipped[guard] = true
  end
  require('reservations').give_back(cjson.decode(arguments[#arguments]))
  for i, unit in ipairs(part.units) do
    if unit.lane >= op.cutoff then break end
    outcomes[i] = batch.attempt(units.run, unit.ops, own_scope)
  end
  note(part, -1)
  count_stubs(part, arguments, -1)
  return outcomes
end

-- discard: drop a decision, once every part is finished.
-- op: as for `decision`.
ops.discard = {}

function ops.discard.run(op, scope)
  local outboxes = KEYS[KEY.OUTBOXES]
  write('HDEL', scope.keys[op.lease_key], op.field)
  for target, forwarder in pairs(common.as_table(call('HGETALL', outboxes))) do
    if forwarder == op.field .. ' ' .. op.lease then
      write('HSET', outboxes, target, '')
      if call('EXISTS', require('outbox').key(target)) == 0 then write('HDEL', outboxes, target) end
    end
  end
end

return ops
