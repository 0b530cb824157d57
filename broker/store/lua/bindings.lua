-- Which queues take copies of which topics. Every node keeps the table in memory.
--
-- The bindings hash maps a queue's tag to a JSON object of routes by topic pattern. The log names
-- the tags that changed, newest first, each as "<version> <tag>". In a cluster, a slot has the
-- routes of its own queues, and the home slot has the whole table and the log.

local bindings = {}
do
  local LOG_LENGTH = 1000

  function bindings.version()
    return tonumber(string.match(read('LINDEX', keys.bindings_log, 0) or '0', '^%d+'))
  end

  function bindings.routes(name)
    return cjson.decode(read('HGET', keys.bindings, name) or '{}')
  end

  -- Returns whether that changed anything.
  function bindings.store(name, routes)
    if not next(routes) then return write('HDEL', keys.bindings, name) == 1 end
    write('HSET', keys.bindings, name, cjson.encode(routes))
    return true
  end

  function bindings.log(name)
    write('LPUSH', keys.bindings_log, integer(bindings.version() + 1) .. ' ' .. name)
    write('LTRIM', keys.bindings_log, 0, LOG_LENGTH - 1)
  end

  function bindings.save(name, routes, awaited)
    if not batch.home or bindings.store(name, routes) then
      post.to_home({op = 'route', name = name, routes = routes}, awaited)
    end
  end

  -- Reports {"bindings", version, 1 if the table starts afresh, {name, routes, ...}} if the node's
  -- table is out of date, and returns whether it was.
  function bindings.report_changes()
    if batch.home then return false end
    local version = bindings.version()
    if version == batch.bindings_version then return false end
    local behind = version - batch.bindings_version
    if batch.bindings_version < 0 or behind < 0 or behind > LOG_LENGTH then
      report('bindings', version, 1, read('HGETALL', keys.bindings))
      return true
    end
    local changes = {}
    for i, entry in ipairs(read('LRANGE', keys.bindings_log, 0, behind - 1)) do
      local name = string.match(entry, '^%d+ (.*)')
      changes[2 * i - 1], changes[2 * i] = name, read('HGET', keys.bindings, name) or '{}'
    end
    report('bindings', version, 0, changes)
    return true
  end
end
