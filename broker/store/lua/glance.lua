-- The glance script, which reads just enough of some queues to tell whether they have changed. It runs apart from the
-- batches, so that an idle queue costs three commands, and on a Cluster no lease in its slot.
--
-- KEYS: each queue's meta hash, ready list and delayed set. They are all in one slot.
-- ARGV: fields of the meta hash.
-- Returns a text for each queue: the lengths of that list and that set, and then those fields, with spaces between.
-- Whatever is absent, or is of the wrong type, reads as 0.

local texts = {}
for at = 1, #KEYS, 3 do
  local found = redis.pcall('HMGET', KEYS[at], unpack(ARGV))
  local words = {tonumber(redis.pcall('LLEN', KEYS[at + 1])) or 0, tonumber(redis.pcall('ZCARD', KEYS[at + 2])) or 0}
  for i = 1, #ARGV do
    words[i + 2] = found[i] or '0'
  end
  texts[#texts + 1] = table.concat(words, ' ')
end
return texts
