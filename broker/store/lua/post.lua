-- Work for other slots of a cluster. It is recorded here as letters, which any node then carries.
--
-- An op names a queue of this slot by the place of its keys, and a *far* one as "<slot> <tag>".
-- Each target slot has an outbox, a list of "<id> <op as JSON>\n<item>". The hash `outboxes` has a field
-- for each: "", or "<verdict's field> <lease>" while letters have left it and may not have arrived.

local post = {sent = 0, reported = {}}

local function is_far(queue)
  return type(queue) == 'string'
end

function post.outbox(slot)
  return keys.outboxes .. ':' .. slot
end

-- One letter for each of items[first..last]. If `awaited`, the client's receipt waits for them.
function post.send(slot, op, items, first, last, awaited)
  local stamp, label = string.format('%s.%d.', batch.lease, batch.serial), ' ' .. cjson.encode(op) .. '\n'
  for i = first, last do
    post.sent = post.sent + 1
    write('RPUSH', post.outbox(slot), stamp .. post.sent .. label .. items[i])
  end
  local note = string.format('%d %d %s', batch.lane, slot, tostring(awaited))
  if post.reported[note] then return end
  post.reported[note] = true
  write('HSETNX', keys.outboxes, slot, '')
  report('posted', batch.lane, slot, awaited and 1 or 0)
end

function post.to_queue(op, items, first, last, awaited)
  post.send(tonumber(string.match(op.queue, '^%d+')), op, items, first, last, awaited)
end

-- For an op on what only the home slot keeps.
function post.to_home(op, awaited)
  if not batch.home then return steps[op.op].run(op) end
  post.send(batch.home, op, {''}, 1, 1, awaited)
end
