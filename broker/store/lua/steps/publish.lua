-- publish: add messages to the back of a queue.
-- op: queue; first and last, the envelopes' places in ARGV.

steps.publish = {}

function steps.publish.check(op)
  if batch.full then
    return 'Redis is full (maxmemory), so the message was not stored; consumers can still drain it'
  end
  return Queue.open(op.queue):check()
end

function steps.publish.run(op)
  local queue = Queue.open(op.queue)
  queue:enrol()
  queue:append(ARGV, op.first, op.last)
  queue:count('enqueued', op.last - op.first + 1)
end
