-- Reads and rewrites stored messages. model/envelope.py describes the format, and supplies its offsets.

local batch = require('batch')

local envelope = {}
local unpack_struct, byte, find, sub = struct.unpack, string.byte, string.find, string.sub

local function has_signature(item)
  return sub(item, 1, 5) == sub(ENVELOPE.SIGNATURE, 1, 5) -- The last byte is the version.
end

-- Returns whether the item is a whole envelope, and if so whether it has a group; the size of its head, which is
-- the fixed fields and the header lines; and its flags. A stub counts as whole.
local function inspect(item)
  if #item <= ENVELOPE.FIXED_SIZE then return false end
  local signature, flags, header_size, body_size = unpack_struct(ENVELOPE.OUTLINE, item)
  local head_size = ENVELOPE.FIXED_SIZE + header_size
  if signature ~= ENVELOPE.SIGNATURE_AS_NUMBER or (#item ~= head_size + 1 + body_size and flags < ENVELOPE.STUB)
    or byte(item, head_size + 1) ~= 10 then
    return false
  end
  return true, flags % (2 * ENVELOPE.GROUPED) >= ENVELOPE.GROUPED, head_size, flags
end
envelope.inspect = inspect

-- Returns the fixed fields of a whole envelope.
function envelope.fields(item)
  local m, _ = {}, nil
  _, m.id, m.flags, m.priority, m.enqueued, m.expires, m.deliveries, m.nacks, m.header_size, m.body_size =
    unpack_struct(ENVELOPE.LAYOUT, item)
  return m
end

function envelope.priority(item)
  return inspect(item) and math.min(9, byte(item, ENVELOPE.PRIORITY_AT)) or ENVELOPE.DEFAULT_PRIORITY
end

function envelope.expiry(item)
  return inspect(item) and unpack_struct('>I8', item, ENVELOPE.EXPIRES_AT) or 0
end

-- Returns an item's message id. One with no envelope has none until it is claimed, and goes by a digest until then.
function envelope.identity(item)
  return inspect(item) and sub(item, ENVELOPE.ID_AT, ENVELOPE.FLAGS_AT - 1) or sub(redis.sha1hex(item), 1, 26)
end

-- Whether an item is the one that a node picked. Copies of a message share an id, so a pick also has
-- a digest of the `size` bytes that the node saw.
function envelope.is_picked(item, pick)
  return envelope.identity(item) == pick.id
    and (not (pick.digest and inspect(item)) or redis.sha1hex(sub(item, 1, pick.size)) == pick.digest)
end

function envelope.is_dead(item)
  return bit.band(byte(item, ENVELOPE.FLAGS_AT), ENVELOPE.DEAD) > 0
end

-- Returns the header lines of a whole envelope.
function envelope.headers(item)
  return sub(item, ENVELOPE.FIXED_SIZE + 1, (select(3, inspect(item))))
end

-- Returns one header's value, still escaped, from a head, or from a whole envelope whose head has this size. The label is
-- its name and a colon.
local function header_in(head, label, head_size)
  local from, to = find(head, label, ENVELOPE.FIXED_SIZE + 1, true)
  while from and from <= (head_size or from) do
    if from == ENVELOPE.FIXED_SIZE + 1 or byte(head, from - 1) == 10 then
      return sub(head, to + 1, (find(head, '\n', to, true) or 0) - 1)
    end
    from, to = find(head, label, to, true)
  end
  return nil
end
envelope.header_in = header_in

-- Returns one header's value, still escaped, from a whole envelope.
function envelope.header(item, name)
  return header_in(sub(item, 1, (select(3, inspect(item)))), name .. ':')
end

-- Returns the group that a head with these flags has, if any, and whether its message closes that.
function envelope.group_in(head, flags)
  local group = flags % (2 * ENVELOPE.GROUPED) >= ENVELOPE.GROUPED and header_in(head, 'JMSXGroupID:')
  return group, group and flags % (2 * ENVELOPE.CLOSES_GROUP) >= ENVELOPE.CLOSES_GROUP
end

-- Does the same for any item.
function envelope.group(item)
  local _, grouped, head_size, flags = inspect(item)
  if not grouped then return false end
  return envelope.group_in(sub(item, 1, head_size), flags)
end

-- Returns the id by which a later message may replace the item, if it has one.
function envelope.replace_id(item)
  local whole, _, _, flags = inspect(item)
  return whole and bit.band(flags, ENVELOPE.REPLACEABLE) > 0 and envelope.header(item, 'replace-id')
end

function envelope.was_delivered(item)
  return inspect(item) and envelope.fields(item).deliveries > 0
end

-- Returns the item's group, if it has one and has been delivered before.
function envelope.retried_group(item)
  local group = envelope.group(item)
  return group and envelope.was_delivered(item) and group
end

-- Returns where a stub's reference begins, which it has in place of its body; or false for any other item.
function envelope.reference_at(item)
  if (byte(item, ENVELOPE.FLAGS_AT) or 0) < ENVELOPE.STUB then return false end
  local whole, _, head_size = inspect(item)
  return whole and head_size + 2
end
envelope.is_stub = envelope.reference_at

-- Returns the size of an item's body, and if it is a whole envelope its expiry, priority and flags, for the price of one.
local function measure(item)
  if #item <= ENVELOPE.FIXED_SIZE then return #item, 0 end
  local signature, flags, priority, expires, header_size, body_size = unpack_struct(ENVELOPE.MEASURES, item)
  local head_size = ENVELOPE.FIXED_SIZE + header_size
  if signature ~= ENVELOPE.SIGNATURE_AS_NUMBER or (#item ~= head_size + 1 + body_size and flags < ENVELOPE.STUB)
    or byte(item, head_size + 1) ~= 10 then
    return #item, 0
  end
  return body_size, expires, priority, flags
end
envelope.measure = measure

function envelope.body_size(item)
  return (measure(item))
end

-- Returns the size of the bodies of items[first..last] together, and that of the largest.
function envelope.body_sizes(items, first, last)
  local total, largest = 0, 0
  for i = first, last do
    local size = measure(items[i])
    total = total + size
    if size > largest then largest = size end
  end
  return total, largest
end

-- Returns an item as a raw queue holds it: the body alone, unless that could pass for an envelope, is elsewhere or is lost.
function envelope.bare(item)
  local whole, _, head_size, flags = inspect(item)
  if not whole or flags >= ENVELOPE.STUB or #item == head_size + 1 and flags % 2 == ENVELOPE.DAMAGED then return item end
  local body = sub(item, head_size + 2)
  return has_signature(body) and item or body
end

local function pack(m, headers, body)
  return struct.pack(ENVELOPE.LAYOUT, ENVELOPE.SIGNATURE, m.id, m.flags, m.priority, m.enqueued, m.expires,
    m.deliveries, m.nacks, #headers, m.body_size or #body) .. headers .. '\n' .. body
end

-- Returns `item` with the fields `m` and, if given, other header lines.
function envelope.rewrite(item, m, headers)
  return pack(m, headers or envelope.headers(item), sub(item, ENVELOPE.FIXED_SIZE + m.header_size + 2))
end

function envelope.new(id, time, headers, body, flags)
  headers = headers .. string.format('timestamp:%d\ncontent-length:%d\n', time, #body)
  return pack({id = id, flags = flags or 0, priority = ENVELOPE.DEFAULT_PRIORITY, enqueued = time,
    expires = 0, deliveries = 0, nacks = 0}, headers, body)
end

-- Gives an envelope to an item that has none: a native producer's body, or a damaged envelope.
function envelope.wrap(item, id)
  id = id or string.format('%s-%011x', batch.settings().id_prefix, batch.write('HINCRBY', KEYS[KEY.LEASE], 'ids', 1))
  return envelope.new(id, batch.now, '', item, has_signature(item) and ENVELOPE.DAMAGED)
end

-- Returns any item as an envelope, for a reader that changes nothing.
function envelope.view(item)
  return inspect(item) and item or envelope.wrap(item, envelope.identity(item))
end

local last_time, last_field -- Many envelopes are given the same expiry.

function envelope.expiring_by(item, time)
  local _, expires, priority = measure(item)
  if not priority or (expires > 0 and expires <= time) then return item end
  if time ~= last_time then last_time, last_field = time, struct.pack('>I8', time) end
  return sub(item, 1, ENVELOPE.EXPIRES_AT - 1) .. last_field .. sub(item, ENVELOPE.DELIVERIES_AT)
end

-- Returns `item` after a delivery that was not acknowledged.
function envelope.returned(item, nacks)
  if nacks > 0 and bit.band(byte(item, ENVELOPE.FLAGS_AT), ENVELOPE.SUSPECT) > 0 then
    item = envelope.suspected(item) -- Its worker has lived to refuse it.
  end
  local deliveries, earlier_nacks = unpack_struct('>I4I4', item, ENVELOPE.DELIVERIES_AT)
  local counts = struct.pack('>I4I4', deliveries + 1, earlier_nacks + nacks)
  return sub(item, 1, ENVELOPE.DELIVERIES_AT - 1) .. counts .. sub(item, ENVELOPE.HEADER_SIZE_AT)
end

-- Returns the envelope that has this head and body, with one header in front of the rest and in place of any of that label.
-- It returns nothing if they do not belong together.
function envelope.join(head, body, label, value)
  if #head < ENVELOPE.FIXED_SIZE then return end
  local signature, _, header_size, body_size = unpack_struct(ENVELOPE.OUTLINE, head)
  if signature ~= ENVELOPE.SIGNATURE_AS_NUMBER or #head ~= ENVELOPE.FIXED_SIZE + header_size or #body ~= body_size then
    return
  end
  local lines = sub(head, ENVELOPE.FIXED_SIZE + 1)
  if find(lines, label, 1, true) then lines = sub((string.gsub('\n' .. lines, '\n' .. label .. '[^\n]*', '')), 2) end
  local sizes = struct.pack('>I4I4', #label + #value + 1 + #lines, body_size)
  return sub(head, 1, ENVELOPE.HEADER_SIZE_AT - 1) .. sizes .. label .. value .. '\n' .. lines .. '\n' .. body
end

-- Returns `item` with this as its record of crashes, or with none. model/suspicion.py describes the record.
function envelope.suspected(item, record)
  local m, headers = envelope.fields(item), envelope.headers(item)
  if bit.band(m.flags, ENVELOPE.SUSPECT) > 0 then headers = string.match(headers, '^[^\n]*\n(.*)') or '' end
  m.flags = bit.band(m.flags, bit.bnot(ENVELOPE.SUSPECT)) + (record and ENVELOPE.SUSPECT or 0)
  return envelope.rewrite(item, m, record and record .. '\n' .. headers or headers)
end

-- Returns `item` as it goes to a dead-letter queue. The rule's texts are escaped header values.
function envelope.dead(item, rule)
  item = envelope.suspected(item)
  local m = envelope.fields(item)
  local added = {
    ['original-destination'] = rule.origin,
    ['original-queue'] = rule.path or nil,
    originalExpiration = string.format('%d', m.expires),
    dlqDeliveryFailureCause = rule.reason,
    ['dead-lettered-at'] = string.format('%d', batch.now),
  }
  for name, value in pairs(rule.headers or {}) do
    added[name] = value
  end
  -- A trail lists the queues that a letter has left since a consumer last had it. See docs/design/exchanges.rst.
  local dropped = {['original-queue'] = true, ['dead-letter-trail'] = not (rule.is_unattended and envelope.is_dead(item))}
  local lines = {}
  for name, value in string.gmatch(envelope.headers(item), '([^:\n]*):([^\n]*)\n') do
    if name == 'destination' then -- A durable subscription's copy names its topic.
      added['original-destination'] = value
    elseif not (added[name] or dropped[name]) then
      lines[#lines + 1] = name .. ':' .. value .. '\n'
    end
  end
  for name, value in pairs(added) do
    lines[#lines + 1] = name .. ':' .. value .. '\n'
  end
  m.flags, m.expires, m.deliveries, m.nacks = ENVELOPE.DEAD + bit.band(m.flags, ENVELOPE.STUB), 0, 0, 0
  return envelope.rewrite(item, m, table.concat(lines))
end

return envelope
