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
function Queue.pass_on(at, item, expires, is_dead)
  if not is_far(at) then return Queue.open(at):take_in(item, expires, is_dead) end
  post.to_queue({op = 'append', queue = at, expires = expires, dead = is_dead}, {item}, 1, 1, not is_dead)
end

-- Disposes of an envelope that has left this queue for a `cause`, which is also the counter's name.
-- `burial` is {queue, origin, path, reason, persistent_only}; with no queue in it, the message is dropped.
function Queue:give_up(item, cause, burial)
  local is_kept = burial.queue and (not burial.persistent_only or envelope.is_persistent(item))
  if is_kept then Queue.pass_on(burial.queue, envelope.dead(item, burial), 0, true) end
  self:count(cause, 1)
  if batch.advise then report(cause, self.tag, envelope.fields(item).id, is_kept and 1 or 0) end
end
