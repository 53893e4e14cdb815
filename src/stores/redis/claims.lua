-- A cluster's nodes and claims. See claims.rs.
local nodes_key, serial_key = KEYS[1], KEYS[2]
local lead, view, request = ARGV[1], cjson.decode(ARGV[2]), cjson.decode(ARGV[3])

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local nodes, stored = {}, redis.call('HGETALL', nodes_key)
for at = 1, #stored, 2 do nodes[stored[at]] = cjson.decode(stored[at + 1]) end

local function save(id)
  redis.call('HSET', nodes_key, id, cjson.encode(nodes[id]))
end

-- Every call raises the serial, so a lower one than the caller has seen means that data was lost.
local serial = redis.call('INCR', serial_key)
if serial <= view.serial or (not nodes[view.id] and view.nodes[view.id]) then
  serial = redis.call('INCRBY', serial_key, view.serial + 1000000)
  for id, known in pairs(view.nodes) do
    if not nodes[id] or nodes[id].epoch < known.epoch then nodes[id] = known end
  end
  for id, node in pairs(nodes) do
    node.asserted, node.era = node.released, serial
    save(id)
  end
end

local me = nodes[view.id] or { epoch = 1, era = 0, asserted = true, released = false }
me.url, me.seen = view.url, now
nodes[view.id] = me
save(view.id)

local function answer(refusal, claims)
  return cjson.encode({ serial = serial, now = now, nodes = nodes, refusal = refusal, claims = claims })
end

local function is_valid(claim)
  return nodes[claim.node] and nodes[claim.node].epoch == claim.epoch
end

local function any_unasserted()
  for _, node in pairs(nodes) do
    if not node.asserted then return true end
  end
end

if request.kind == 'beat' then
  return answer()
elseif request.kind == 'release' then
  local node = nodes[request.node]
  if not node then return answer('no-such-node') end
  if now - node.seen < request.silence then return answer('alive') end
  node.epoch, node.released, node.asserted = node.epoch + 1, true, true
  save(request.node)
  return answer()
elseif request.kind == 'withdraw' then
  local claim = redis.call('GET', lead .. request.subject)
  claim = claim and cjson.decode(claim)
  if claim and claim.node == view.id and not claim.task then redis.call('DEL', lead .. request.subject) end
  return answer()
end

local asserting = request.kind == 'assert'
local is_current = me.epoch == view.epoch and me.era == view.era
if not is_current or not (asserting or (me.asserted and not me.released)) then return answer('rejoining') end
-- What a released node remembers is the older news, so it asserts last.
if asserting and me.released and any_unasserted() then return answer('unsettled') end

local claims = {}
for subject, wanted in pairs(request.subjects) do
  local held = redis.call('GET', lead .. subject)
  held = held and cjson.decode(held)
  local is_mine = held and held.node == view.id
  -- A message that has led to a task stays answered, whatever becomes of its node.
  if held and (is_valid(held) or held.task) and not (is_mine and wanted.task) then
    claims[subject] = held
  elseif not asserting and not held and any_unasserted() then
    return answer('unsettled')
  elseif request.kind ~= 'look' then
    wanted.node, wanted.epoch = view.id, me.epoch
    wanted.moved = held and (held.moved or not is_mine)
    redis.call('SET', lead .. subject, cjson.encode(wanted))
    if wanted.digest then redis.call('EXPIRE', lead .. subject, ARGV[4]) end
    claims[subject] = wanted
  elseif held then
    claims[subject] = { node = '', moved = true }
  end
end
if asserting and request.last then
  me.asserted, me.released = true, false
  save(view.id)
end
return answer(nil, claims)
