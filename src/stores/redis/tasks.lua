-- One scope's tasks and their index. See tasks.rs.
local index, entries, expiries = KEYS[1], KEYS[2], KEYS[3]
local operation, scoped, unscoped = ARGV[1], ARGV[2], ARGV[3]

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local TERMINAL = { ['3'] = true, ['4'] = true, ['5'] = true, ['7'] = true }
local FOR_EVER = 100 * 365 * 86400000
local SWEEP = 1000

local function parse(entry)
  local revision, state, context, time = entry:match('^(%d+)|(%d+)|(%x+)|(%d+)$')
  return tonumber(revision), state, context, time
end

-- A task is in the index once for each filter that finds it.
local function members(id, entry)
  local _, state, context, time = parse(entry)
  local place = '|' .. time .. '|' .. id
  return place, 's' .. state .. place, 'c' .. context .. place, 'c' .. context .. 's' .. state .. place
end

local function forget(id)
  local entry = redis.call('HGET', entries, id)
  if entry then
    redis.call('ZREM', index, members(id, entry))
    redis.call('HDEL', entries, id)
  end
  redis.call('ZREM', expiries, id)
end

local function note(id, entry, life)
  forget(id)
  local a, b, c, d = members(id, entry)
  redis.call('ZADD', index, 0, a, 0, b, 0, c, 0, d)
  redis.call('HSET', entries, id, entry)
  redis.call('ZADD', expiries, now + life, id)
  -- The index lasts as long as its last task.
  for _, key in ipairs(KEYS) do
    if redis.call('PTTL', key) < life then redis.call('PEXPIRE', key, string.format('%d', life)) end
  end
end

local function sweep(limit)
  local expired = redis.call('ZRANGEBYSCORE', expiries, '-inf', '(' .. now, 'LIMIT', 0, limit)
  for _, id in ipairs(expired) do forget(id) end
  return #expired
end

if operation == 'put' then
  local id, entry, json, seconds = ARGV[4], ARGV[5], ARGV[6], ARGV[7]
  local old = redis.call('HGET', entries, id)
  if old and redis.call('EXISTS', scoped .. id) == 1 then
    local revision, state = parse(old)
    if TERMINAL[state] or revision >= parse(entry) then return end
  end
  redis.call('SET', scoped .. id, json, 'EX', seconds)
  note(id, entry, seconds * 1000)
  sweep(10)
elseif operation == 'take in' then
  local id, entry, key = ARGV[4], ARGV[5], ARGV[6]
  local old, life = redis.call('HGET', entries, id), redis.call('PTTL', key)
  local is_shadowed = key ~= scoped .. id and redis.call('EXISTS', scoped .. id) == 1
  if life ~= -2 and not is_shadowed and (not old or parse(old) == 0) then
    note(id, entry, life == -1 and FOR_EVER or life)
  end
elseif operation == 'remove' then
  local id, may_be_unscoped = ARGV[4], ARGV[5] == '1'
  redis.call('DEL', scoped .. id)
  if may_be_unscoped and unscoped ~= '' then redis.call('DEL', unscoped .. id) end
  forget(id)
elseif operation == 'page' then
  -- Answers nothing when it had to mend the index, and is then asked again.
  local oldest, newest, from, limit = ARGV[4], ARGV[5], ARGV[6], ARGV[7]
  local is_mended, tasks, room, is_cut, last = sweep(SWEEP) == SWEEP, {}, tonumber(ARGV[8]), 0, ''
  for _, member in ipairs(redis.call('ZREVRANGEBYLEX', index, from, oldest, 'LIMIT', 0, limit)) do
    if room < 0 then
      is_cut = 1
      break
    end
    local id = member:match('^[^|]*|%d+|(.*)$')
    -- GET would fail on a key of another type.
    local json = redis.call('MGET', scoped .. id)[1] or (unscoped ~= '' and redis.call('MGET', unscoped .. id)[1])
    if json then
      tasks[#tasks + 1], room, last = json, room - #json, member
    else
      forget(id)
      redis.call('ZREM', index, member)
      is_mended = true
    end
  end
  if not is_mended then return { redis.call('ZLEXCOUNT', index, oldest, newest), tasks, is_cut, last } end
end
