-- Where each waiting message with a replace id is. waiting.lua keeps this up to date.
--
-- An id names a message among those of its own topic only. That matters to the queues that get copies from several: a
-- durable subscription, a queue that an operator has bound, and a virtual topic's queue that has a wildcard in its name.
--
-- The `replaceable` hash maps a digest of the id and any such topic to the message's own id, the size of its body, when it
-- was sent, and its place, which is {priority, bookmark, any segment's number} or {due, sequence}. If the message took the
-- place of another, `overwritten` is what the queue's `replaced` counter then came to, and `first` says which had that
-- place first: {when it was sent, its id}.
--
-- A move, a retry, an import or a replay can bring more messages with the same digest. Their entries are in the `namesakes`
-- sorted set, which is in the order of its members' text: digest, message id, a sequence number and the entry. When the
-- message in the hash leaves, a namesake takes its field. So the hash alone says whether any message has the id.
--
-- A message that a consumer holds cannot be replaced, but it must not come back after a newer one either. So the `held` hash
-- maps the same digest to the ids of such messages. Each has a *mark*: false, true once a newer one is sent, or 'cancelled'.

local batch, envelope = require('batch'), require('envelope')

local call, write = redis.call, batch.write
local replace_ids = {MOST_AT_ONCE = 500} -- One step removes no more namesakes than this.

local function field_of(item)
  local id = envelope.replace_id(item)
  if not id then return end
  local topic = envelope.header(item, 'destination') or envelope.header(item, 'replace-id-topic')
  return redis.sha1hex(topic and topic .. '\n' .. id or id)
end

-- Returns the first `count` members of the namesakes that begin with this text.
local function namesakes(queue, prefix, count)
  return call('ZRANGEBYLEX', queue:key('namesakes'), '[' .. prefix, '(' .. prefix .. '\255', 'LIMIT', 0, count)
end

-- Returns the part of a member that gives it its place in the set, and its entry as JSON.
local function split(member)
  return string.match(member, '^([^\n]*\n)(.*)$')
end

local function entry_in(member)
  return cjson.decode((select(2, split(member))))
end

local function was_dropped_unread(queue, entry)
  return entry.segment and not require('segments').get(queue, entry.segment)
end

-- Removes the entry that has a field of the hash, and gives the field to any namesake.
local function vacate(queue, field)
  local heir = namesakes(queue, field, 1)[1]
  if not heir then return write('HDEL', queue:key('replaceable'), field) end
  write('ZREM', queue:key('namesakes'), heir)
  write('HSET', queue:key('replaceable'), field, (select(2, split(heir))))
end

local function first_under(queue, field)
  while true do
    local entry = call('HGET', queue:key('replaceable'), field)
    entry = entry and cjson.decode(entry)
    if not (entry and was_dropped_unread(queue, entry)) then return entry end
    vacate(queue, field)
  end
end

-- Returns the entry of a waiting message that has the item's replace id, if there is one.
function replace_ids.find(queue, item)
  local field = field_of(item)
  return field and first_under(queue, field)
end

-- Returns that entry, followed by those of up to `most` of its namesakes.
function replace_ids.find_all(queue, item, most)
  local field = field_of(item)
  local entries = {field and first_under(queue, field) or nil}
  for _, member in ipairs(entries[1] and namesakes(queue, field, most) or {}) do
    local entry = entry_in(member)
    if was_dropped_unread(queue, entry) then
      write('ZREM', queue:key('namesakes'), member)
    else
      entries[#entries + 1] = entry
    end
  end
  return entries
end

-- Returns whether more messages have the item's replace id than one step may remove.
function replace_ids.are_too_many(queue, item)
  local field = field_of(item)
  return field and namesakes(queue, field, replace_ids.MOST_AT_ONCE)[replace_ids.MOST_AT_ONCE] ~= nil
end

-- Returns the entry of the message that has this digest and this message id, if it waits.
function replace_ids.entry_of(queue, field, id)
  local first = first_under(queue, field)
  if not first or first.id == id then return first end
  local member = namesakes(queue, field .. id, 1)[1]
  return member and entry_in(member)
end

-- Removes the entry of the message that has this `id` and the item's replace id. Copies that share both leave in turn.
function replace_ids.forget(queue, item, id)
  local field = field_of(item)
  local first = field and first_under(queue, field)
  if not first then return end
  if first.id == id then return vacate(queue, field) end
  local member = namesakes(queue, field .. id, 1)[1]
  if member then write('ZREM', queue:key('namesakes'), member) end
end

-- Notes that the item has been added at this place, or with none, removed.
function replace_ids.note(queue, item, place)
  local id = envelope.identity(item)
  if not place then return replace_ids.forget(queue, item, id) end
  local field = field_of(item)
  if not field then return end
  place.id, place.size, place.sent = id, envelope.body_size(item), envelope.fields(item).enqueued
  place.stub = envelope.is_stub(item) and require('stubs').label(item) or nil
  place.metered = queue.numbers.metered and require('meters').sum({item}) or nil
  place.due = place.due and string.format('%d', place.due) -- JSON would round a far one.
  local entry = cjson.encode(place)
  if write('HSETNX', queue:key('replaceable'), field, entry) == 0 then
    local sequence = string.format('%016x\n', queue:count('sequence', 1))
    write('ZADD', queue:key('namesakes'), 0, field .. id .. sequence .. entry)
  end
end

-- Notes that a ready item is now in the segment with this number.
function replace_ids.note_sealed(queue, item, segment)
  local field, id = field_of(item), envelope.identity(item)
  local function seal(entry)
    if entry.id ~= id or entry.due or entry.segment then return nil end
    entry.segment = segment
    return cjson.encode(entry)
  end
  local first = field and first_under(queue, field)
  if not first then return end
  local sealed = seal(first)
  if sealed then return write('HSET', queue:key('replaceable'), field, sealed) end
  for _, member in ipairs(namesakes(queue, field .. id, replace_ids.MOST_AT_ONCE)) do
    sealed = seal(entry_in(member))
    if sealed then
      write('ZREM', queue:key('namesakes'), member)
      return write('ZADD', queue:key('namesakes'), 0, split(member) .. sealed)
    end
  end
end

-- Has the index cleared of the entries that name a segment which has just been dropped unread.
function replace_ids.prune_soon(queue)
  if call('EXISTS', queue:key('replaceable')) == 0 then return end
  queue:set('prune_at', 0)
  queue:tend_by(batch.now)
end

-- Removes a slice of those entries, or the whole index if the queue `is_empty`. Returns whether there is more to do.
function replace_ids.prune(queue, is_empty)
  local key, cursor = queue:key('replaceable'), queue:get('prune_at')
  if is_empty and call('EXISTS', key) == 1 then write('UNLINK', key, queue:key('namesakes')) end
  if not cursor then return false end
  local following, entries = unpack(call('HSCAN', key, cursor, 'COUNT', batch.SLICE_ITEMS))
  for field, entry in pairs(require('common').as_table(entries)) do
    if was_dropped_unread(queue, cjson.decode(entry)) then first_under(queue, field) end -- It clears what it passes.
  end
  queue:set('prune_at', following ~= '0' and tonumber(following) or nil)
  return following ~= '0'
end

local function read_held(queue, field)
  return cjson.decode(call('HGET', queue:key('held'), field) or '{}')
end
replace_ids.held_under = read_held

local function save_held(queue, field, held)
  if next(held) then
    write('HSET', queue:key('held'), field, cjson.encode(held))
  else
    write('HDEL', queue:key('held'), field)
  end
end

-- Notes that the item has gone to a consumer.
function replace_ids.hold(queue, item)
  local field = field_of(item)
  if not field then return end
  local held = read_held(queue, field)
  held[envelope.identity(item)] = false
  save_held(queue, field, held)
end

-- Notes that a client has sent the item, which is therefore newer than any with its replace id that consumers hold; or with
-- `is_cancel`, that it has cancelled those. Returns how many they hold, and how many of those were still wanted.
function replace_ids.supersede(queue, item, is_cancel)
  local field = field_of(item)
  local held, count, wanted = field and read_held(queue, field) or {}, 0, 0
  for id, mark in pairs(held) do
    held[id], count, wanted = is_cancel and 'cancelled' or mark or true, count + 1, wanted + (mark and 0 or 1)
  end
  if count > 0 then save_held(queue, field, held) end
  return count, wanted
end

-- Returns whether a consumer holds any message with the item's replace id.
function replace_ids.is_held(queue, item)
  return call('HEXISTS', queue:key('held'), field_of(item)) == 1
end

-- Returns the mark of an item that has been replaced or cancelled while a consumer has held it.
function replace_ids.mark_of(queue, item)
  local field = field_of(item)
  return field and read_held(queue, field)[envelope.identity(item)]
end

-- Notes that the item is leaving a consumer. If it must not come back, it returns why, which is the name of a counter.
-- Safe to run twice.
function replace_ids.let_go(queue, item)
  local field, id = field_of(item), envelope.identity(item)
  local held = field and read_held(queue, field) or {}
  local mark = held[id]
  if mark == nil then return false end
  held[id] = nil
  save_held(queue, field, held)
  return mark == true and 'replaced' or mark
end

return replace_ids
