-- Work that spans slots of a cluster. crossing.py has the protocol.
--
-- A *piece* is one slot's share, as the ARGV of a batch of its own. Its JSON has keys, policies, units
-- (each with its number in `lane`), and notes, which are fields for the record of the lease that prepared it.
-- A *verdict* is "<cutoff> <slots>" in the deciding lease's record: the units before the cutoff count.

local function within(arguments, action)
  local piece, outer_keys, outer_arguments, outer_policies = cjson.decode(arguments[1]), KEYS, ARGV, policies
  KEYS, ARGV, policies = piece.keys, arguments, piece.policies
  Queue.forget_all()
  local result = action(piece)
  KEYS, ARGV, policies = outer_keys, outer_arguments, outer_policies
  Queue.forget_all()
  return result
end

local function reserve(room, sign)
  for field, amount in pairs(room) do
    if write('HINCRBY', keys.reserved, field, integer(sign * amount)) <= 0 then write('HDEL', keys.reserved, field) end
  end
end

-- An empty note is a pin, and several pieces may have one on the same pending list.
local function note(record, field, value, sign)
  local count = value == '' and (tonumber(read('HGET', record, field)) or 0) + sign or sign
  if count <= 0 then return write('HDEL', record, field) end
  write('HSET', record, field, value == '' and count or value)
end

-- prepare: check a piece, and store it unless none of it can count. The room that it needs in queues
-- with caps is reserved, and noted after its arguments.
-- op: key; first and last, the piece's places in ARGV.
-- Returns {} if every unit passed, or else {the number of the first that did not, the reason}.

steps.prepare = {}

function steps.prepare.run(op)
  local arguments = {}
  for i = op.first, op.last do
    arguments[#arguments + 1] = ARGV[i]
  end
  local key = KEYS[op.key]
  return within(arguments, function(piece)
    local plan, refusal = {}, {}
    for i, unit in ipairs(piece.units) do
      local reason = attempt(check_all, unit.ops, plan)
      if reason and i == 1 then return {unit.lane, reason} end
      if reason then
        refusal = {unit.lane, reason}
        break
      end
    end
    local room = {}
    for queue, added in pairs(plan) do
      if type(queue) == 'table' and added.count > 0 then
        room['count ' .. queue.tag] = added.count
        room['bytes ' .. queue.tag] = added.bytes > 0 and added.bytes or nil
      end
    end
    reserve(room, 1)
    push('RPUSH', key, arguments, 1, #arguments)
    write('RPUSH', key, cjson.encode(room))
    for field, value in pairs(piece.notes) do
      note(keys.lease, field, value, 1)
    end
    return refusal
  end)
end

-- vet: make the checks of ops that will come by letter.
-- op: ops.

steps.vet = {run = function() end}

function steps.vet.check(op, plan)
  return check_all(op.ops, plan)
end

-- decide: run this slot's units up to the first that is refused, and record the verdict.
-- op: field, the verdict's; lease, under which the pieces expect it; slots; cutoff, as the other slots
--     allow; units, each {number, ops}.
-- Returns each unit's outcome, up to and including a refusal.

steps.decide = {}

function steps.decide.check(op)
  if op.lease ~= batch.lease or read('HEXISTS', keys.lease, op.field) == 1 then
    return 'the broker lost its place in Redis, so the frame was not applied'
  end
end

function steps.decide.run(op)
  local outcomes, cutoff = {}, op.cutoff
  batch.deciding = op.field .. ' ' .. op.lease
  for i, unit in ipairs(op.units) do
    outcomes[i] = attempt(check_and_run, unit.ops)
    if type(outcomes[i]) == 'string' then
      cutoff = unit.number
      break
    end
  end
  write('HSET', keys.lease, op.field, cutoff .. ' ' .. op.slots)
  return outcomes
end

-- verdict: read one. If there is none yet, there never will be one but "0".
-- op: field; lease and lease_key, the deciding lease's.
-- Returns the cutoff.

steps.verdict = {}

function steps.verdict.run(op)
  if read('HEXISTS', keys.nodes, op.lease) == 1 then write('HSETNX', KEYS[op.lease_key], op.field, '0 ') end
  changed = true -- the replicas must have it before anyone acts on it
  return tonumber(string.match(read('HGET', KEYS[op.lease_key], op.field) or '0', '^%d+'))
end

-- finish: run the units of a stored piece that count, and remove it. Any node may.
-- op: key; cutoff.
-- Returns their outcomes, or 0 if there is no such piece.

steps.finish = {}

function steps.finish.run(op)
  local key = KEYS[op.key]
  local arguments = read('LRANGE', key, 0, -1)
  write('UNLINK', key)
  return #arguments > 0 and within(arguments, function(piece)
    local outcomes = {}
    reserve(cjson.decode(arguments[#arguments]), -1)
    for i, unit in ipairs(piece.units) do
      if unit.lane >= op.cutoff then break end
      outcomes[i] = attempt(run_all, unit.ops)
    end
    for field, value in pairs(piece.notes) do
      note(piece.keys[2], field, value, -1)
    end
    return outcomes
  end)
end

-- discard: drop a verdict, once every piece is finished.
-- op: as for `verdict`.

steps.discard = {}

function steps.discard.run(op)
  write('HDEL', KEYS[op.lease_key], op.field)
  for target, carrier in pairs(as_table(read('HGETALL', keys.outboxes))) do
    if carrier == op.field .. ' ' .. op.lease then
      write('HSET', keys.outboxes, target, '')
      if read('EXISTS', post.outbox(target)) == 0 then write('HDEL', keys.outboxes, target) end
    end
  end
end
