-- Where a queue's messages go that are not to be delivered now: into its delayed set, or to another queue.

-- A sequence number leads the member, so that equal bodies stay distinct and equal times keep order.
function Queue:delay(item, time)
  local sequence = string.format('%016x', self:count('sequence', 1))
  write('ZADD', self.delayed, integer(time), sequence .. item)
  self:weigh_delayed(item, 1)
  self:tend_by(time)
end

local function split_delayed(member)
  return tonumber(string.sub(member, 1, 16), 16), string.sub(member, 17)
end

-- The index in the delayed set of the first member that is not before this time and sequence number.
function Queue:delayed_place(due, sequence)
  local low = read('ZCOUNT', self.delayed, '-inf', '(' .. integer(due))
  local high = read('ZCOUNT', self.delayed, '-inf', integer(due))
  while low < high do
    local middle = math.floor((low + high) / 2)
    local found = split_delayed(read('ZRANGE', self.delayed, middle, middle)[1])
    if found < sequence then low = middle + 1 else high = middle end
  end
  return low
end

-- Adds an envelope that another queue has let go of to the back of the queue that an op names as `at`.
function Queue.pass_on(at, item, expires, awaited)
  if is_far(at) then return post.to_queue({op = 'append', queue = at, expires = expires}, {item}, 1, 1, awaited) end
  Queue.open(at):append({item}, 1, 1, expires)
  Queue.open(at):report_filled()
end

-- Disposes of an envelope that has left this queue for a `cause`, which is also the counter's name.
-- `burial` is {queue, origin, path, reason}; with no queue in it, the message is dropped.
function Queue:give_up(item, cause, burial)
  if burial.queue then Queue.pass_on(burial.queue, envelope.dead(item, burial), 0) end
  self:count(cause, 1)
  if batch.advise then report(cause, self.tag, envelope.fields(item).id, burial.queue and 1 or 0) end
end
