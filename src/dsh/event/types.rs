//! The types of event that the relay acts on, under dsh's names for them.

macro_rules! event_types {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum EventType {
            $($variant,)*
        }

        impl EventType {
            /// `None` for any other. dsh adds types with each release.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

event_types! {
    TurnStart = "turn/start",
    TurnEnd = "turn/end",
    StepStart = "step/start",
    StepEnd = "step/end",
    InboxSpliced = "agent/inbox/spliced",
    UserMessage = "user/message",
    SystemMessage = "system/message",
    DeveloperMessage = "developer/message",
    AssistantMessage = "assistant/message",
    AssistantAttempt = "assistant/attempt",
    AssistantChunk = "assistant/chunk",
    RequestHeader = "request/header",
    RetryScheduled = "llm/retry",
    RetryStarted = "llm/retry-started",
    ToolCall = "tool/call",
    ToolResult = "tool/result",
    ProgramCall = "tool/ptc-dispatch",
    ApprovalAsked = "approval/asked",
    ApprovalDecided = "approval/decided",
    HookInvoked = "hook/invoked",
    HookResult = "hook/result",
    SubagentCatalog = "subagent/catalog",
    SubagentDescriptor = "subagent/descriptor",
    Presented = "deliverables/presented",
    JobRegistered = "job/registered",
    JobSettled = "job/settled",
    GoalChange = "goal/change",
    TodoWrite = "todo/write",
    Title = "session/title",
    CompactionEnd = "compaction/end",
    SeedEnd = "session/end-seed",
}

impl EventType {
    /// Those that make up the conversation that the model sees.
    pub const MESSAGES: [Self; 5] = [
        Self::UserMessage,
        Self::SystemMessage,
        Self::DeveloperMessage,
        Self::AssistantMessage,
        Self::ToolResult,
    ];
}
