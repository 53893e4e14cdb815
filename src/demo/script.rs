//! Chooses the scripted model's reply. `docs/commands.md` lists the directives.

use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;

/// dsh adds user-role text of its own to a conversation. These openings mark it.
const INJECTED: [&str; 6] = [
    "<system-reminder>",
    "Current runtime context",
    "Time sampled",
    "Your parent agent id",
    "Image sha256:",
    "Image \"",
];
const TITLE_WORDS: usize = 5;
const MAX_DELTAS: usize = 10_000_000;

/// A request to the Messages API, which is what dsh speaks to its model.
#[derive(Deserialize)]
pub struct ModelRequest {
    pub model: String,
    messages: Vec<Turn>,
    #[serde(default)]
    tools: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
struct Turn {
    role: String,
    content: Content,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Content {
    Plain(String),
    Blocks(Vec<InputBlock>),
}

#[derive(Deserialize)]
struct InputBlock {
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    content: Option<Content>,
}

impl Content {
    fn blocks(&self) -> &[InputBlock] {
        match self {
            Self::Plain(_) => &[],
            Self::Blocks(blocks) => blocks,
        }
    }

    fn texts(&self) -> Vec<&str> {
        match self {
            Self::Plain(text) => vec![text],
            Self::Blocks(blocks) => {
                blocks.iter().filter_map(|block| block.text.as_deref()).collect()
            }
        }
    }
}

pub enum Block {
    Text(String),
    Thought(String),
    /// Seven characters a delta, wherever that cuts a word.
    Split(String),
    /// "w0 w1 ...", a word a delta.
    Numbered {
        count: usize,
        pause: Duration,
    },
    /// Deltas that are already JSON strings, for text that Rust cannot hold.
    Escaped(&'static [&'static str]),
    Tool {
        name: String,
        arguments: String,
    },
}

pub enum ScriptedReply {
    Stream {
        blocks: Vec<Block>,
        stop_reason: &'static str,
    },
    /// Sends the text and drops the connection, unless this is dsh's retry.
    Flaky,
    Refuse(u16),
}

impl ScriptedReply {
    pub fn text(text: impl Into<String>) -> Self {
        Self::blocks(vec![Block::Text(text.into())])
    }

    fn blocks(blocks: Vec<Block>) -> Self {
        Self::Stream { blocks, stop_reason: "end_turn" }
    }
}

fn prompts(turns: &[Turn]) -> Vec<&str> {
    let from_user = turns.iter().filter(|turn| turn.role == "user");
    let is_prompt = |text: &&str| !INJECTED.iter().any(|mark| text.trim_start().starts_with(mark));
    from_user.flat_map(|turn| turn.content.texts()).filter(is_prompt).collect()
}

/// The first words of the prompt that dsh quotes, without a tool's arguments.
fn title(request: &ModelRequest) -> Option<String> {
    #[derive(Deserialize)]
    struct Quoted {
        text: String,
    }
    let (_, json) = prompts(&request.messages).first()?.split_once('\n')?;
    let quoted: Vec<Quoted> = serde_json::from_str(json).ok()?;
    let words = quoted.first()?.text.split_whitespace().take_while(|word| !word.starts_with('{'));
    let words = Vec::from_iter(words.take(TITLE_WORDS)).join(" ");
    (!words.is_empty()).then(|| crate::text::excerpt(&words, 60).into())
}

pub fn reply_to(request: &ModelRequest) -> ScriptedReply {
    // dsh offers no tools when it asks for a title.
    if request.tools.is_empty() {
        return ScriptedReply::text(title(request).unwrap_or_else(|| "Scripted title".to_owned()));
    }
    if prompts(&request.messages)
        .iter()
        .rfind(|prompt| prompt.contains('@'))
        .is_some_and(|it| it.contains("@loop"))
    {
        let call = Block::Tool { name: "glob".into(), arguments: r#"{"pattern":"*"}"#.into() };
        return ScriptedReply::Stream {
            blocks: vec![Block::Text("once more".into()), call],
            stop_reason: "tool_use",
        };
    }
    let answered = request.messages.iter().rposition(|turn| turn.role == "assistant");
    let fresh = &request.messages[answered.map_or(0, |last| last + 1)..];
    let fresh_blocks = || fresh.iter().flat_map(|turn| turn.content.blocks());
    let unanswered = prompts(fresh);
    let Some(prompt) = unanswered.last() else {
        let results = fresh_blocks().filter_map(|block| block.content.as_ref());
        let said = results.map(|result| result.texts().concat()).collect::<Vec<_>>().join(" | ");
        return ScriptedReply::text(format!("tool said: {}", crate::text::excerpt(&said, 2000)));
    };
    // LiteLLM puts the role before each message.
    let lines = prompt.lines().map(|line| line.strip_prefix("user: ").unwrap_or(line));
    let calls = lines.filter_map(|line| line.strip_prefix("@tool ")?.split_once(' '));
    let calls: Vec<_> = calls
        .map(|(name, arguments)| Block::Tool { name: name.into(), arguments: arguments.into() })
        .collect();
    if !calls.is_empty() {
        return ScriptedReply::Stream { blocks: calls, stop_reason: "tool_use" };
    }
    let mut words = prompt.split([' ', '\n', '"']).skip_while(|word| !word.starts_with('@'));
    let directive = words.next().unwrap_or_default();
    let mut number = || words.next().and_then(|word| word.parse::<u32>().ok());
    match (directive, number()) {
        ("@stream", Some(count)) => {
            let pause = Duration::from_millis(number().unwrap_or(0).into());
            ScriptedReply::blocks(vec![Block::Numbered {
                count: MAX_DELTAS.min(count as usize),
                pause,
            }])
        }
        ("@fail", Some(status @ 400..=599)) => ScriptedReply::Refuse(status as u16),
        ("@think", _) => ScriptedReply::blocks(vec![
            Block::Thought("pondering deeply".into()),
            Block::Text("thought done".into()),
        ]),
        ("@split", _) => {
            ScriptedReply::blocks(vec![Block::Split(prompt.replacen("@split ", "", 1))])
        }
        ("@flaky", _) => ScriptedReply::Flaky,
        ("@maxtokens", _) => ScriptedReply::Stream {
            blocks: vec![Block::Text("cut off".into())],
            stop_reason: "max_tokens",
        },
        ("@count", _) => {
            let seen = prompts(&request.messages).iter().filter(|p| p.contains("@count")).count();
            ScriptedReply::text(format!("prompts seen: {seen}"))
        }
        ("@model", _) => {
            ScriptedReply::text(format!("model: {}, tools: {}", request.model, request.tools.len()))
        }
        ("@images", _) => ScriptedReply::text(format!(
            "images: {}",
            fresh_blocks().filter(|b| b.kind == "image").count()
        )),
        ("@oddtext", _) => ScriptedReply::blocks(vec![Block::Escaped(&[
            r#""lone \ud83d nul \u0000 split \ud83d""#,
            r#""\ude00 end""#,
        ])]),
        _ => ScriptedReply::text(format!("echo: {}", unanswered.join("\n"))),
    }
}
