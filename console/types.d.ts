// What the relay sends to the console. Only the type checker reads this file.

interface About {
  agent: string;
  caller: string;
  isAdmin: boolean;
  isDemo: boolean;
  hasDsh: boolean;
  hasAgents: boolean;
  url: string;
  a2aUrl: string;
  bodyBytes: number;
}

/** What the views share. */
interface App {
  about: About;
  relay: import('./api.js').Relay;
  sessions: import('./sessions.js').Sessions;
  requests: import('./requests.js').Requests;
}

interface View {
  element: HTMLElement;
  dispose(): void;
}

interface SessionLine {
  id: string;
  title: string | null;
  origin: 'a2a' | 'gateway' | 'dsh' | 'webhook';
  owner: string | null;
  agent: string | null;
  state: 'idle' | 'running' | 'failed' | 'waiting';
  tokens: number;
  activeAt: number;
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
  | { kind: 'user'; text: string; attachments: Attachment[] }
  | { kind: 'assistant'; html: string; thought: string; calls: Call[]; usage: Usage | null; model: string | null }
  | { kind: 'result'; callId: string; text: string; isError: boolean }
  | { kind: 'asked'; id: string; callId: string | null }
  | { kind: 'decided'; id: string; outcome: string }
  | { kind: 'subagent'; childId: string; label: string }
  | { kind: 'files'; files: { name: string; description: string }[] }
  | { kind: 'notice'; text: string }
  | { kind: 'failure'; text: string; code: string };

type Entry = Content & { seq: number; time: number };

interface Status {
  title: string | null;
  running: boolean;
  todos: { content: string; status: string }[] | null;
  queued: string[];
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
  request: { toolName?: string; callId?: string; reason?: string; arguments?: Record<string, unknown>; questions?: Question[] };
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
