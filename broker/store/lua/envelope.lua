-- Reads and rewrites stored messages. envelope.py describes the format.

local envelope = {}
do
  local SIGNATURE, VERSION = '\137HOOF', 1
  local LAYOUT, FIXED_SIZE, SIZES_AT = '>c5Bc26BBI8I8I4I4I4I4', 66, 59
  local DEFAULT_PRIORITY, DAMAGED = 4, 1

  function envelope.is_whole(item)
    if #item <= FIXED_SIZE or string.sub(item, 1, 6) ~= '\137HOOF\1' then return false end
    local header_size, body_size = struct.unpack('>I4I4', item, SIZES_AT)
    return #item == FIXED_SIZE + header_size + 1 + body_size
      and string.byte(item, FIXED_SIZE + header_size + 1) == 10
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

  -- Gives an envelope to an item that has none: a native producer's body, or a damaged envelope.
  function envelope.wrap(item)
    local id = string.format('%s-%011x', batch.lease, write('HINCRBY', keys.lease, 'ids', 1))
    local flags = string.sub(item, 1, #SIGNATURE) == SIGNATURE and DAMAGED or 0
    local headers = 'timestamp:' .. integer(now) .. '\ncontent-length:' .. #item .. '\n'
    return pack({id = id, flags = flags, priority = DEFAULT_PRIORITY, enqueued = now, expires = 0,
      deliveries = 0, nacks = 0}, headers, item)
  end

  -- `item` after a delivery that was not acknowledged.
  function envelope.returned(item, nacks)
    local m = envelope.fields(item)
    m.deliveries, m.nacks = m.deliveries + 1, m.nacks + nacks
    return envelope.rewrite(item, m)
  end

  -- `item` as it goes to a dead-letter queue. `origin` and `reason` are escaped header values.
  function envelope.dead(item, origin, reason)
    local m = envelope.fields(item)
    local added = {
      ['original-destination'] = origin,
      originalExpiration = integer(m.expires),
      dlqDeliveryFailureCause = reason,
    }
    local lines = {}
    for name, value in string.gmatch(envelope.headers(item, m), '([^:\n]*):([^\n]*)\n') do
      if not added[name] then lines[#lines + 1] = name .. ':' .. value .. '\n' end
    end
    for name, value in pairs(added) do
      lines[#lines + 1] = name .. ':' .. value .. '\n'
    end
    m.flags, m.expires, m.deliveries, m.nacks = 0, 0, 0, 0
    return envelope.rewrite(item, m, table.concat(lines))
  end
end
