-- Running ops. A unit is a list of them that is all or nothing.

-- Returns a reason to refuse. The node has a far queue's checks made in that queue's slot.
local function check_all(ops, plan)
  for _, op in ipairs(ops) do
    local far = is_far(op.queue)
    local check = not far and steps[op.op].check
    -- A full Redis is not sent the messages, so there are none to post.
    local refusal = check and check(op, plan) or far and not op.drops and batch.full
    if refusal then return refusal end
  end
end

local function run_all(ops)
  local results = {}
  for i, op in ipairs(ops) do
    if is_far(op.queue) then
      post.to_queue(op, ARGV, op.first, op.last, true)
      results[i] = 0
    else
      results[i] = steps[op.op].run(op) or 0
    end
  end
  return results
end

local function check_and_run(ops)
  return check_all(ops, {}) or run_all(ops)
end

-- Returns what `action` does, or why it failed: a key that someone has damaged should fail one client,
-- not the whole batch.
local function attempt(action, ...)
  local ran, outcome = pcall(action, ...)
  if ran then return outcome end
  return 'Redis failed part of the way: ' .. (type(outcome) == 'table' and outcome.err or outcome)
end
