-- Where each waiting message with a replace id is. waiting.lua keeps this up to date.
--
-- An id names a message among those of its own topic only. That matters to the queues that get copies from several: a
-- durable subscription, and a virtual topic's queue that has a wildcard in its name.
--
-- The `replaceable` hash maps a digest of the id and any such topic to the message's own id, the size of its body, when it
-- was sent, and its place, which is {priority, bookmark, any segment's number} or {due, sequence}. If the message took the
-- place of another, `overwritten` is what the queue's `replaced` counter then came to, and `first` says which had that
-- place first: {when it was sent, its id}.
--
-- A message that a consumer holds cannot be replaced, but it must not come back after a newer one either. So the `held` hash
-- maps the same digest to the ids of such messages. Each has a *mark*: false, true once a newer one is sent, or 'cancelled'.

local batch, envelope = require('batch'), require('envelope')

local replace_ids = {}

local function field_of(queue, item)
  local id = envelope.replace_id(item)
  if not id then return end
  local topic = envelope.header(item, 'destination')
    or string.find(queue:tag(), '[*>]') and envelope.header(item, 'original-destination')
  return redis.sha1hex(topic and topic .. '\n' .. id or id)
end

-- Returns the entry of the waiting message that this item would replace, if there is one.
function replace_ids.find(queue, item)
  local field = field_of(queue, item)
  local entry = field and redis.call('HGET', queue:key('replaceable'), field)
  entry = entry and cjson.decode(entry)
  if not (entry and entry.segment) or require('segments').get(queue, entry.segment) then return entry end
  replace_ids.forget(queue, item) -- Its segment was dropped unread.
end

function replace_ids.forget(queue, item)
  batch.write('HDEL', queue:key('replaceable'), field_of(queue, item))
end

-- Notes that the item has been added at this place, or with none, removed. An operator can move several with one replace id
-- into a queue. The last in line is then the one to be replaced, so that the new value comes after all the others.
function replace_ids.note(queue, item, place)
  local field, id = field_of(queue, item), envelope.identity(item)
  if field and place then
    place.id, place.size, place.sent = id, envelope.body_size(item), envelope.fields(item).enqueued
    place.stub = envelope.is_stub(item) and require('stubs').label(item) or nil
    place.metered = queue.numbers.metered and require('meters').sum({item}) or nil
    place.due = place.due and string.format('%d', place.due) -- JSON would round a far one.
    local command = place.is_at_front and 'HSETNX' or 'HSET'
    place.is_at_front = nil
    batch.write(command, queue:key('replaceable'), field, cjson.encode(place))
  elseif field and (replace_ids.find(queue, item) or {}).id == id then
    replace_ids.forget(queue, item)
  end
end

function replace_ids.note_sealed(queue, item, segment)
  local entry = replace_ids.find(queue, item)
  if entry and entry.id == envelope.identity(item) and not (entry.due or entry.segment) then
    entry.segment = segment
    batch.write('HSET', queue:key('replaceable'), field_of(queue, item), cjson.encode(entry))
  end
end

-- Has the index cleared of the entries that name a segment which has just been dropped unread.
function replace_ids.prune_soon(queue)
  if redis.call('EXISTS', queue:key('replaceable')) == 0 then return end
  queue:set('prune_at', 0)
  queue:tend_by(batch.now)
end

-- Removes a slice of those entries, or the whole index if the queue `is_empty`. Returns whether there is more to do.
function replace_ids.prune(queue, is_empty)
  local key, cursor = queue:key('replaceable'), queue:get('prune_at')
  if is_empty and redis.call('EXISTS', key) == 1 then batch.write('UNLINK', key) end
  if not cursor then return false end
  local following, entries = unpack(redis.call('HSCAN', key, cursor, 'COUNT', batch.SLICE_ITEMS))
  for field, entry in pairs(require('common').as_table(entries)) do
    local segment = cjson.decode(entry).segment
    if segment and not require('segments').get(queue, segment) then batch.write('HDEL', key, field) end
  end
  queue:set('prune_at', following ~= '0' and tonumber(following) or nil)
  return following ~= '0'
end

local function read_held(queue, field)
  return cjson.decode(redis.call('HGET', queue:key('held'), field) or '{}')
end
replace_ids.held_under = read_held

local function save_held(queue, field, held)
  if next(held) then
    batch.write('HSET', queue:key('held'), field, cjson.encode(held))
  else
    batch.write('HDEL', queue:key('held'), field)
  end
end

-- Notes that the item has gone to a consumer.
function replace_ids.hold(queue, item)
  local field = field_of(queue, item)
  if not field then return end
  local held = read_held(queue, field)
  held[envelope.identity(item)] = false
  save_held(queue, field, held)
end

-- Notes that a client has sent the item, which is therefore newer than any with its replace id that consumers hold; or with
-- `is_cancel`, that it has cancelled those. Returns how many they hold, and how many of those were still wanted.
function replace_ids.supersede(queue, item, is_cancel)
  local field = field_of(queue, item)
  local held, count, wanted = field and read_held(queue, field) or {}, 0, 0
  for id, mark in pairs(held) do
    held[id], count, wanted = is_cancel and 'cancelled' or mark or true, count + 1, wanted + (mark and 0 or 1)
  end
  if count > 0 then save_held(queue, field, held) end
  return count, wanted
end

-- Returns whether a consumer holds any message with the item's replace id.
function replace_ids.is_held(queue, item)
  return redis.call('HEXISTS', queue:key('held'), field_of(queue, item)) == 1
end

-- Returns the mark of an item that has been replaced or cancelled while a consumer has held it.
function replace_ids.mark_of(queue, item)
  local field = field_of(queue, item)
  return field and read_held(queue, field)[envelope.identity(item)]
end

-- Notes that the item is leaving a consumer. If it must not come back, it returns why, which is the name of a counter.
-- Safe to run twice.
function replace_ids.let_go(queue, item)
  local field, id = field_of(queue, item), envelope.identity(item)
  local held = field and read_held(queue, field) or {}
  local mark = held[id]
  if mark == nil then return false end
  held[id] = nil
  save_held(queue, field, held)
  return mark == true and 'replaced' or mark
end

return replace_ids
