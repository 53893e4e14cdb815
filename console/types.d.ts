// What the relay sends to the console. Only the type checker reads this file.

interface About {
  caller: string;
  isAdmin: boolean;
  isDemo: boolean;
  hasDsh: boolean;
  hasAgents: boolean;
  agents: Agent[];
  url: string;
  mcpUrl: string | null;
  bodyBytes: number;
}

interface Agent {
  id: string;
  name: string;
  description: string;
  url: string;
  takesRepo: boolean;
  repos: string[];
  defaultRepo: string | null;
}

type Children = import('preact').ComponentChildren;

/** What the views share. */
interface App {
  about: About;
  relay: import('./api.js').Relay;
  saved: import('./saved.js').Saved;
  sessions: import('./sessions.js').Sessions;
  requests: import('./requests.js').Requests;
  drafts: import('./drafts.js').Drafts;
  outbox: import('./outbox.js').Outbox;
}

interface SessionLine {
  id: string;
  title: string | null;
  origin: 'a2a' | 'gateway' | 'dsh' | 'webhook';
  owner: string | null;
  agent: string | null;
  state: 'idle' | 'running' | 'failed' | 'waiting' | 'silent';
  tokens: number;
  activeAt: number;
  silentSince: number | null;
}

interface SessionList {
  node: string;
  sessions: SessionLine[];
  hasMore: boolean;
  requests: Record<string, string>;
}

interface Target {
  sessionId: string;
  parentId?: string;
}

interface Call {
  id: string;
  name: string;
  arguments: string;
}

interface Usage {
  inputTokens: number;
  outputTokens: number;
  cacheReadTokens?: number;
  cacheWriteTokens?: number;
}

interface Attachment {
  attachmentId: string;
  name?: string;
  mediaType?: string;
}

type Content =
  | { kind: 'user'; text: string; attachments: Attachment[]; requestId: string }
  | { kind: 'assistant'; html: string; thought: string; calls: Call[]; usage: Usage | null; model: string | null }
  | { kind: 'result'; callId: string; text: string; isError: boolean }
  | { kind: 'asked'; id: string; callId: string | null }
  | { kind: 'decided'; id: string; outcome: string }
  | { kind: 'subagent'; childId: string; label: string }
  | { kind: 'files'; files: { name: string; description: string }[] }
  | { kind: 'gap'; missing: number }
  /** The page's own: an answer that dsh had not stored when it stopped. */
  | { kind: 'unfinished'; html: string }
  | { kind: 'notice'; text: string }
  | { kind: 'failure'; text: string; code: string };

type Entry = Content & { seq: number; time: number };

interface Status {
  title: string | null;
  running: boolean;
  todos: { content: string; status: string }[] | null;
  queued: Queued[];
  isReading: boolean;
  silentSince: number | null;
  isHeldBack: boolean;
}

interface Queued {
  itemId: string | null;
  requestId: string;
  text: string;
  attachments: Attachment[];
}

interface Change {
  opening?: { start: number; readOnly: 'notInDsh' | 'dshIsDown' | null };
  entries: Entry[];
  status?: Status;
  draft?: { html: string; thought: string };
}

interface Question {
  id: string;
  question: string;
  header?: string;
  detail?: string;
  options?: { label: string; description?: string }[];
  multiSelect?: boolean;
}

interface DshRequest {
  type: 'waterfall';
  eventId: string;
  agentId: string;
  request: {
    toolName?: string;
    callId?: string;
    reason?: string;
    /** Text if they were cut. */
    arguments?: Record<string, unknown> | string;
    rule?: { decision: string; rule: string; message?: string };
    questions?: Question[];
  };
}

type HostItem = DshRequest | { type: 'ready'; clientId: string } | { type: 'cancel'; eventId: string } | { type: 'emit' };

interface TaskLine {
  id: string;
  owner: string;
  agent: string;
  contextId: string;
  sessionId: string | null;
  state: string;
  prompt: string;
  createdAt: string | null;
  changedAt: string;
}

interface TaskPage {
  tasks: TaskLine[];
  total: number;
  nextPageToken: string | null;
}

interface Part {
  name: string;
  isUp: boolean | null;
  about: string;
  lags: [number, string][];
  lastError: { at: string; message: string } | null;
}

interface Health {
  at: string;
  parts: Part[];
  events: number;
  tokens: number;
}

interface Changes {
  checkout: { name?: string; url?: string; ref?: string; commit: string; submodules: number; lfsFiles: number };
  summary: { filesChanged: number; insertions: number; deletions: number };
  omissions: string[];
}

interface FilePage {
  files: { path: string; type: string; bytes?: number; modifiedAt?: string }[];
  nextPageToken: string;
}

interface UsageRow {
  day: string;
  caller: string;
  agent: string;
  model: string;
  calls: number;
  totalTokens: number;
  estimatedTokens: number;
  usd: number | null;
}

interface Budget {
  budget: 'tokens_per_task' | 'tokens_per_day' | 'usd_per_month';
  limit: number;
  spent: number;
  resetsAt: string | null;
}

interface UsageReport {
  rows: UsageRow[];
  you?: { budgets: Budget[] };
  missingNodes?: string[];
}

interface WorkerLine {
  id: string;
  node: string;
  agent: string;
  caller: string | null;
  sandboxed: boolean;
  state: string;
  memoryBytes: number | null;
  sessions: number | null;
  ageSeconds: number;
}

interface AuditEntry {
  id: string;
  time: string;
  action: string;
  caller: string | null;
  agent: string | null;
  sessionId: string | null;
  taskId: string | null;
  detail: Record<string, string>;
}
