-- Streams. A consumer group is an ordinary queue that tops itself up from its place in the stream, so
-- it is claimed from, retried and requeued like any other.
--
-- A stream and its groups are queues whose policy has `stream`, the place of its key, and for a group also
-- `group`. An entry from STOMP has the fields `hb`, its envelope's head, and `body`. If the stream has a limit
-- in bytes, the entry also has `hb_end`, which is what the counter `appended` stood at once the entry was added.

local batch, common, envelope = require('batch'), require('common'), require('envelope')

local call, integer, now = redis.call, common.integer, batch.now
local streams = {}

function streams.key(queue)
  return queue.scope.keys[queue.policy.stream]
end

function streams.check(queue)
  return common.wrong_type(streams.key(queue), 'stream')
end

-- Returns the id of the last entry that a group has read, if there is such a group.
function streams.place_of(queue)
  if not queue.policy.group then return nil end
  for _, fields in ipairs(redis.pcall('XINFO', 'GROUPS', streams.key(queue))) do
    local group = common.as_table(fields)
    if group.name == queue.policy.group then return group['last-delivered-id'] end
  end
end

-- Returns the entry {id, fields} as an envelope with an `offset` header.
local function as_envelope(stream, entry)
  local id, fields = entry[1], common.as_table(entry[2])
  -- A message that was forwarded from a stream still has its offset there, which this replaces.
  local item = fields.hb and fields.body and envelope.join(fields.hb, fields.body, 'offset:', id)
  if item then return item end
  local headers = 'offset:' .. id .. '\n' .. (fields.body and '' or 'content-type:application/json\n')
  local time = math.min(tonumber(string.match(id, '^%d+')), 2 ^ 53)
  local message_id = string.sub(redis.sha1hex(stream .. id), 1, 26)
  return envelope.new(message_id, time, headers, fields.body or cjson.encode(fields))
end

-- Calls `next_entries(count, last id)` until it has `count` envelopes, or `size` bytes, or there are no more.
-- Returns them, the last one's entry id, whether more may follow, and their size.
function streams.read(stream, count, size, next_entries)
  local items, bytes, chunk, last = {}, 0, 1, false
  while #items < count and bytes < size do
    local wanted = math.min(chunk, count - #items)
    local entries = next_entries(wanted, last)
    for _, entry in ipairs(entries) do
      items[#items + 1], last = as_envelope(stream, entry), entry[1]
      bytes = bytes + #items[#items]
    end
    if #entries < wanted then return items, last, false, bytes end
    chunk = common.next_chunk(chunk, #items, bytes)
  end
  return items, last, true, bytes
end

-- Brings unread entries into a group's queue: at most so many, and about so many bytes. If Redis has no room
-- for more, the queue `is_held_back`.
function streams.pull(queue, count, size)
  local stream, group = streams.key(queue), queue.policy.group
  if count <= 0 or streams.check(queue) or call('EXISTS', stream) == 0 then return end
  local room = require('memory').room_for_entries(queue, stream)
  if room == 0 then
    queue.is_held_back = true
    return
  end
  local items, _, more, bytes = streams.read(stream, count, math.min(size, room), function(at_once)
    local found = redis.pcall('XREADGROUP', 'GROUP', group, 'hoofbeat', 'COUNT', at_once, 'NOACK', 'STREAMS', stream, '>')
    if not found then return {} end
    if not found.err then return found[1][2] end
    -- Someone has deleted the stream, so the group starts again with the new one.
    batch.write('XGROUP', 'CREATE', stream, group, 0)
    queue:report_filled()
    return {}
  end)
  if #items > 0 then
    require('admission').append(queue, items, 1, #items)
    queue:count('pulled', #items)
    require('memory').note_growth(bytes)
  end
  if more and (#items > 0 or size <= 0) then queue:report_filled() end
end

-- Does as `cut` for a metered stream, whose entries have to be read as they go.
local function cut_metered(queue, strategy, threshold)
  local stream, count, before = streams.key(queue), batch.SLICE_ITEMS, '+'
  if strategy == 'MAXLEN' then
    count = math.min(count, call('XLEN', stream) - threshold)
  elseif string.find(threshold, '[1-9]') then
    before = '(' .. (string.find(threshold, '-', 1, true) and threshold or threshold .. '-0')
  else
    count = 0
  end
  local meters, trimmed = require('meters'), 0
  local _, _, unfinished = streams.read(stream, count, batch.SLICE_BYTES, function(wanted, previous)
    local entries = call('XRANGE', stream, previous and '(' .. previous or '-', before, 'COUNT', wanted)
    for _, entry in ipairs(entries) do
      local fields = common.as_table(entry[2])
      if fields.hb and fields.body then meters.count(queue, fields.hb .. '\n' .. fields.body, -1) end
    end
    trimmed = trimmed + #entries
    return entries
  end)
  if trimmed == 0 then return false, 0 end
  batch.write('XTRIM', stream, 'MAXLEN', call('XLEN', stream) - trimmed)
  queue:count('trimmed', trimmed)
  return unfinished and (strategy ~= 'MAXLEN' or call('XLEN', stream) > tonumber(threshold)), trimmed
end

-- Removes a slice of the oldest entries, as XTRIM's MAXLEN or MINID would. Returns whether more may be left, and how many.
function streams.cut(queue, strategy, threshold)
  if queue.numbers.metered then return cut_metered(queue, strategy, threshold) end
  local stream = streams.key(queue)
  -- The approximate form does a bounded amount of work, and the exact one then has little left.
  local trimmed = call('XTRIM', stream, strategy, '~', threshold, 'LIMIT', 20 * batch.SLICE_ITEMS)
  local unfinished = trimmed >= 10 * batch.SLICE_ITEMS
  if not unfinished then trimmed = trimmed + call('XTRIM', stream, strategy, threshold) end
  if trimmed > 0 then queue:count('trimmed', trimmed) end
  return unfinished, trimmed
end

-- Removes a slice of the entries that have `keep_bytes` of newer bodies behind them. Returns whether more may be left.
-- Another program's entry is not counted, and goes when a later one of ours does.
local function cut_to_bytes(queue)
  local stream, last_end = streams.key(queue), (queue:get('appended') or 0) - queue.policy.keep_bytes
  if last_end < 0 then return false end
  local from, surplus, bytes, unfinished = '-', 0, 0, true
  for place = 1, batch.SLICE_ITEMS do
    local entry = call('XRANGE', stream, from, '+', 'COUNT', 1)[1]
    local fields = entry and common.as_table(entry[2]) or {}
    local own_end = tonumber(fields.hb_end)
    if not entry or (own_end and own_end > last_end) then
      unfinished = false
      break
    end
    if own_end then surplus = place end
    from, bytes = '(' .. entry[1], bytes + #(fields.body or '')
    if surplus > 0 and bytes >= batch.SLICE_BYTES then break end
  end
  if surplus == 0 then return false end
  return streams.cut(queue, 'MAXLEN', integer(call('XLEN', stream) - surplus)) or unfinished
end

-- Applies the stream's retention, and returns when its oldest entry will be too old, if ever.
function streams.trim(queue)
  local stream, policy = streams.key(queue), queue.policy
  if policy.keep_length and streams.cut(queue, 'MAXLEN', integer(policy.keep_length)) then return now end
  if policy.keep_bytes and cut_to_bytes(queue) then return now end
  if not policy.keep_ms then return end
  if streams.cut(queue, 'MINID', integer(math.max(0, now - policy.keep_ms))) then return now end
  local oldest = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
  return oldest and math.max(now + 100, math.min(string.match(oldest[1], '^%d+') + policy.keep_ms + 1, 2 ^ 53))
end

-- Adds items[first..last] to a stream, and applies its retention.
function streams.append(queue, items, first, last)
  require('lifecycle').enrol(queue)
  queue:sample()
  local stream = streams.key(queue)
  for i = first, last do
    local item = items[i]
    local whole, _, head_size = envelope.inspect(item)
    if not whole or queue.policy.has_alias then
      if not whole then item = envelope.wrap(item) end
      if queue.policy.has_alias then item = require('numbering').stamp(item, (queue:get('enqueued') or 0) + i - first) end
      head_size = select(3, envelope.inspect(item))
    end
    if queue.numbers.metered then require('meters').count(queue, item, 1) end
    local head, body = string.sub(item, 1, head_size), string.sub(item, head_size + 2)
    if queue.policy.keep_bytes then
      batch.write('XADD', stream, '*', 'body', body, 'hb', head, 'hb_end', integer(queue:count('appended', #body)))
    else
      batch.write('XADD', stream, '*', 'body', body, 'hb', head)
    end
  end
  queue:count('enqueued', last - first + 1)
  if queue.policy.has_alias then queue:report_filled() end -- The node may have known only of the alias.
  local next_trim = streams.trim(queue)
  if next_trim then queue:tend_by(next_trim) end
end

return streams
