-- Reads and rewrites stored messages. envelope.py describes the format.

local envelope = {DEFAULT_PRIORITY = 4, BLANK = '\137HOOF\0'}
do
  local SIGNATURE, VERSION = '\137HOOF', 1
  local LAYOUT, FIXED_SIZE = '>c5Bc26BBI8I8I4I4I4I4', 66
  -- What `inspect` needs, as numbers, since Lua would have to allocate a string.
  local OUTLINE, SIGNATURE_AND_VERSION = '>I6xxxxxxxxxxxxxxxxxxxxxxxxxxBxxxxxxxxxxxxxxxxxxxxxxxxxI4I4', 0x89484F4F4601
  local FLAGS_AT, PRIORITY_AT, EXPIRES_AT, SIZES_AT = 33, 34, 43, 59
  local DAMAGED, GROUPED, CLOSES_GROUP, DEAD = 1, 2, 4, 16

  function envelope.has_signature(item)
    return string.sub(item, 1, #SIGNATURE) == SIGNATURE
  end

  -- Returns whether the item is a whole envelope, and whether it has a group.
  function envelope.inspect(item)
    if #item <= FIXED_SIZE then return false end
    local signature, flags, header_size, body_size = struct.unpack(OUTLINE, item)
    local whole = signature == SIGNATURE_AND_VERSION and #item == FIXED_SIZE + header_size + 1 + body_size
      and string.byte(item, FIXED_SIZE + header_size + 1) == 10
    return whole, whole and flags % 4 >= GROUPED
  end

  function envelope.priority(item)
    return envelope.inspect(item) and math.min(9, string.byte(item, PRIORITY_AT)) or envelope.DEFAULT_PRIORITY
  end

  function envelope.expiry(item)
    return envelope.inspect(item) and struct.unpack('>I8', item, EXPIRES_AT) or 0
  end

  -- An item with no envelope has no id until it is claimed, and goes by a digest until then.
  function envelope.identity(item)
    return envelope.inspect(item) and string.sub(item, 7, 32) or string.sub(redis.sha1hex(item), 1, 26)
  end

  -- A whole envelope without its body.
  function envelope.head(item)
    return string.sub(item, 1, FIXED_SIZE + struct.unpack('>I4', item, SIZES_AT))
  end

  function envelope.is_persistent(item)
    return string.find('\n' .. string.sub(envelope.head(item), FIXED_SIZE + 1), '\npersistent:true\n', 1, true)
  end

  -- Copies of a message share an id, so a pick also has a digest of the `size` bytes that the node saw.
  function envelope.is_picked(item, pick)
    return envelope.identity(item) == pick.id
      and (not envelope.inspect(item) or redis.sha1hex(string.sub(item, 1, pick.size)) == pick.digest)
  end

  -- Returns the item's group, if it has one, and whether this message ends it.
  function envelope.group(item)
    if not select(2, envelope.inspect(item)) then return nil end
    local group = string.match('\n' .. string.sub(envelope.head(item), FIXED_SIZE + 1), '\nJMSXGroupID:([^\n]*)')
    return group, group and bit.band(string.byte(item, FLAGS_AT), CLOSES_GROUP) > 0
  end

  -- The fixed fields of a whole envelope.
  function envelope.fields(item)
    local m, _ = {}
    _, _, m.id, m.flags, m.priority, m.enqueued, m.expires, m.deliveries, m.nacks, m.header_size =
      struct.unpack(LAYOUT, item)
    return m
  end

  function envelope.headers(item, m)
    return string.sub(item, FIXED_SIZE + 1, FIXED_SIZE + m.header_size)
  end

  local function pack(m, headers, body)
    return struct.pack(LAYOUT, SIGNATURE, VERSION, m.id, m.flags, m.priority, m.enqueued, m.expires,
      m.deliveries, m.nacks, #headers, #body) .. headers .. '\n' .. body
  end

  -- `item` with the fields `m` and, if given, other headers.
  function envelope.rewrite(item, m, headers)
    return pack(m, headers or envelope.headers(item, m), string.sub(item, FIXED_SIZE + m.header_size + 2))
  end

  function envelope.new(id, time, headers, body, flags)
    headers = headers .. 'timestamp:' .. integer(time) .. '\ncontent-length:' .. #body .. '\n'
    return pack({id = id, flags = flags or 0, priority = envelope.DEFAULT_PRIORITY, enqueued = time,
      expires = 0, deliveries = 0, nacks = 0}, headers, body)
  end

  -- Gives an envelope to an item that has none: a native producer's body, or a damaged envelope.
  function envelope.wrap(item, id)
    id = id or string.format('%s-%011x', batch.id_prefix, write('HINCRBY', keys.lease, 'ids', 1))
    return envelope.new(id, now, '', item, envelope.has_signature(item) and DAMAGED)
  end

  function envelope.body(item)
    return envelope.inspect(item) and string.sub(item, #envelope.head(item) + 2) or item
  end

  function envelope.body_size(item)
    return envelope.inspect(item) and struct.unpack('>I4', item, SIZES_AT + 4) or #item
  end

  function envelope.expiring_by(item, time)
    local expiry = envelope.expiry(item)
    if not envelope.inspect(item) or (expiry > 0 and expiry <= time) then return item end
    return string.sub(item, 1, EXPIRES_AT - 1) .. struct.pack('>I8', time) .. string.sub(item, EXPIRES_AT + 8)
  end

  -- Any item as an envelope, for a reader that changes nothing.
  function envelope.view(item)
    return envelope.inspect(item) and item or envelope.wrap(item, envelope.identity(item))
  end

  -- `item` after a delivery that was not acknowledged.
  function envelope.returned(item, nacks)
    local m = envelope.fields(item)
    m.deliveries, m.nacks = m.deliveries + 1, m.nacks + nacks
    return envelope.rewrite(item, m)
  end

  -- `item` as it goes to a dead-letter queue. The burial's texts are escaped header values.
  function envelope.dead(item, burial)
    local m = envelope.fields(item)
    local added = {
      ['original-destination'] = burial.origin,
      ['original-queue'] = burial.path or nil,
      originalExpiration = integer(m.expires),
      dlqDeliveryFailureCause = burial.reason,
    }
    local lines = {}
    for name, value in string.gmatch(envelope.headers(item, m), '([^:\n]*):([^\n]*)\n') do
      if name == 'destination' then -- a durable subscription's copy names its topic
        added['original-destination'] = value
      elseif not added[name] and name ~= 'original-queue' then
        lines[#lines + 1] = name .. ':' .. value .. '\n'
      end
    end
    for name, value in pairs(added) do
      lines[#lines + 1] = name .. ':' .. value .. '\n'
    end
    m.flags, m.expires, m.deliveries, m.nacks = DEAD, 0, 0, 0
    return envelope.rewrite(item, m, table.concat(lines))
  end
end
