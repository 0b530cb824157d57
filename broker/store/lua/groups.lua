-- Who owns each message group. Only Redis keeps this.
--
-- The groups hash maps a group to its owner: a holder, with "/<n>" after it for any but the first consumer
-- to share that pending list. A group is owned for as long as the holder exists.
--
-- Messages that were passed over may be wanted once their group is free, so the hash also has a log of the
-- latest such events, under "\n<number>". Each is "<bookmark> <group>" if a group is free from there on, or
-- "\n<holder>" if all of a holder's are. The counter `freed` numbers them. No group has a line end in its name.

local batch = require('batch')

local call, write = redis.call, batch.write
local groups = {}

local MOST_GROUPS, LOG_LENGTH = 65536, 1024

local function log(queue, event)
  write('HSET', queue.groups, '\n' .. queue:count('freed', 1) % LOG_LENGTH, event)
  queue:count('rewinds', 1)
  queue:report_filled()
end

-- The events after this number, or false if they are no longer all known.
function groups.freed_since(queue, number)
  local events, latest = {}, queue:get('freed') or 0
  if latest < number or latest - number > LOG_LENGTH then return false end
  for each = number + 1, latest do
    events[#events + 1] = call('HGET', queue.groups, '\n' .. each % LOG_LENGTH)
    if not events[#events] then return false end
  end
  return events
end

-- Returns the group's owner, or false.
function groups.owner(queue, group)
  local owner = call('HGET', queue.groups, group)
  return owner and call('HEXISTS', queue.holders, string.match(owner, '^[^/]*')) == 1 and owner
end

function groups.assign(queue, group, owner)
  if write('HSET', queue.groups, group, owner) == 1 and call('HLEN', queue.groups) > MOST_GROUPS + LOG_LENGTH then
    local forgotten = call('HRANDFIELD', queue.groups)
    if string.byte(forgotten) ~= 10 then groups.close(queue, forgotten) end
  end
end

-- With no bookmark, any of its messages may have been passed over.
function groups.close(queue, group, bookmark)
  write('HDEL', queue.groups, group)
  log(queue, (bookmark and string.format('%d ', bookmark) or ' ') .. group)
end

function groups.disown(queue, holder)
  if call('EXISTS', queue.groups) == 1 then log(queue, '\n' .. holder) end
end

return groups
