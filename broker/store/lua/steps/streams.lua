-- The steps on streams. Each op has `queue`, the stream or one of its groups; see streams.lua.

local function check(op, plan)
  local queue = Queue.open(op.queue)
  return wrong_type(KEYS[queue.policy.stream], 'stream') or queue:check() or queue:check_new(plan)
end

-- record: add messages to a stream.
-- op: first and last, the envelopes' places in ARGV.

steps.record = {}

function steps.record.check(op, plan)
  return batch.full or check(op, plan)
end

function steps.record.run(op)
  local queue = Queue.open(op.queue)
  queue:enrol()
  queue:sample()
  for i = op.first, op.last do
    local head = envelope.head(ARGV[i])
    write('XADD', KEYS[queue.policy.stream], '*', 'body', string.sub(ARGV[i], #head + 2), 'hb', head)
  end
  queue:count('enqueued', op.last - op.first + 1)
  local next_trim = streams.trim(queue)
  if next_trim then queue:tend_by(next_trim) end
end

-- locate: turn an offset into the id after which to read.
-- op: after, an id or "next" or "last"; group, if one is to be created there unless it exists.

steps.locate = {check = check}

function steps.locate.run(op)
  local queue = Queue.open(op.queue)
  local stream, after_id = KEYS[queue.policy.stream], op.after
  if after_id == 'next' or after_id == 'last' then
    local skipped = after_id == 'last' and 2 or 1
    local entry = read('XREVRANGE', stream, '+', '-', 'COUNT', skipped)[skipped]
    after_id = entry and entry[1] or '0-0'
  end
  if op.group then
    queue:enrol()
    local created = redis.pcall('XGROUP', 'CREATE', stream, op.group, after_id, 'MKSTREAM')
    if created.err and not string.find(created.err, 'BUSYGROUP') then error(created) end
  end
  return after_id
end

-- read: a slice of a stream, for a subscriber with no group.
-- op: after; count; size.
-- Returns {envelopes, the last one's entry id, 1 if more may follow}.

steps.read = {}

function steps.read.check(op)
  return wrong_type(KEYS[Queue.open(op.queue).policy.stream], 'stream')
end

-- Across all the reads of this batch.
local bytes_left = 2 * SLICE_BYTES

function steps.read.run(op)
  local stream = KEYS[Queue.open(op.queue).policy.stream]
  local count, size = math.min(op.count, SLICE_ITEMS), math.min(op.size, bytes_left)
  local items, last, more = streams.read(stream, count, size, function(wanted, previous)
    return read('XRANGE', stream, '(' .. (previous or op.after), '+', 'COUNT', wanted)
  end)
  for _, item in ipairs(items) do
    bytes_left = bytes_left - #item - 1024
  end
  return {items, last or op.after, more and 1 or 0}
end
