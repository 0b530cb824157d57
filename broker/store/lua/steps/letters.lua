-- The steps that carry letters (see post.lua), and the ops that only letters and Lua itself ask for.

-- letters: read a slice of an outbox.
-- op: target, a slot.
-- Returns {how many there are, the oldest letters, its field in `outboxes`}.

steps.letters = {}

function steps.letters.run(op)
  local outbox, letters, bytes, chunk = post.outbox(op.target), {}, 0, 4
  local length = read('LLEN', outbox)
  while #letters < math.min(length, 4 * SLICE_ITEMS) and bytes < SLICE_BYTES do
    for _, letter in ipairs(read('LRANGE', outbox, #letters, #letters + chunk - 1)) do
      letters[#letters + 1], bytes = letter, bytes + #letter
    end
    chunk = next_chunk(chunk, #letters, bytes)
  end
  return {length, letters, read('HGET', keys.outboxes, op.target) or ''}
end

-- collect: as part of `decide`, remove the oldest letters of an outbox, unless another node has, or is
-- still carrying earlier ones.
-- op: target; count; last, the id of the last of them; too_late, the reason to refuse with.

steps.collect = {}

function steps.collect.check(op)
  local letter = read('LINDEX', post.outbox(op.target), op.count - 1) or ''
  return (string.match(letter, '^%S*') ~= op.last or read('HGET', keys.outboxes, op.target) ~= '') and op.too_late
end

function steps.collect.run(op)
  write('LTRIM', post.outbox(op.target), op.count, -1)
  write('HSET', keys.outboxes, op.target, batch.deciding)
end

-- receive: run a letter's op. Its sender has been told that it is stored, so no cap may refuse it.
-- op: letter.

steps.receive = {}

function steps.receive.check(op)
  return check_queue(op.letter)
end

function steps.receive.run(op)
  steps[op.letter.op].run(op.letter)
end

-- append: add dead or moved messages to the back of a queue.
-- op: queue; first and last; expires; dead, if they have just been dead-lettered.

steps.append = {}

function steps.append.run(op)
  for i = op.first, op.last do
    Queue.open(op.queue):take_in(ARGV[i], op.expires, op.dead)
  end
end

-- index: list a queue or a stream, or strike it off and add its counters to the broker's.
-- op: tag; stream, if it is one; totals, if it is gone.

steps.index = {}

function steps.index.run(op)
  local index = op.stream and keys.streams or keys.queues
  if not op.totals then return write('ZADD', index, 0, op.tag) end
  write('ZREM', index, op.tag)
  for counter, total in pairs(op.totals) do
    redis.pcall('HINCRBY', keys.totals, counter, total)
  end
end

-- tally: add to one of the broker's counters.
-- op: counter; amount.

steps.tally = {}

function steps.tally.run(op)
  redis.pcall('HINCRBY', keys.totals, op.counter, op.amount)
end

-- route: enter a queue's routes in the table that the nodes route by.
-- op: name; routes, which may be none.

steps.route = {}

function steps.route.run(op)
  if bindings.store(op.name, op.routes) then bindings.log(op.name) end
end
