//! A session of the stand-in, and the frames of its turns.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::{Duration, SystemTime};

use actix_web::web;

use super::super::{Value, json, text, unique};
use super::{Host, Stream, padded_word};

const MODEL: &str = "deepseek-flash";
const PROVIDER: &str = "deepseek-official";
/// The sizes of the real dsh's system prompt, runtime context and tool schemas.
const PROMPT_BYTES: usize = 5500;
const CONTEXT_BYTES: usize = 1700;
const SCHEMA_BYTES: usize = 25_900;

pub struct Session {
    id: String,
    header: Value,
    /// Each a record, as JSON.
    log: Vec<String>,
    followers: Vec<Weak<Stream>>,
    turns: u32,
    revision: usize,
    /// How many words the model call under way has streamed.
    streamed: Option<usize>,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

fn words(words: &str) -> Value {
    json!([{"type": "text", "text": words}])
}

fn filler(bytes: usize) -> String {
    "Some \"instructions\" for a model, line by line.\n".chars().cycle().take(bytes).collect()
}

fn text_chunks(count: usize) -> Value {
    let (gaps, texts): (_, Vec<_>) =
        (vec![0; count.saturating_sub(1)], (0..count).map(padded_word).collect());
    json!({"type": "text-chunks", "time0": now(), "index": 0, "dt": gaps, "texts": texts})
}

impl Session {
    pub fn new(id: &str, cwd: &Value) -> Self {
        let header = json!({"version": 4, "id": id, "createdAt": now(), "cwd": cwd, "isSeeded": false, "agentPreset": "standard"});
        let (log, followers) = Default::default();
        let mut session = Self {
            id: id.to_owned(),
            header,
            log,
            followers,
            turns: 0,
            revision: 0,
            streamed: None,
        };
        session.event("permission/preset", json!({"preset": "workspace-write"}));
        session.event("sandbox/mode", json!({"mode": "workspace-write"}));
        session.event("approval/policy", json!({"policy": "ask"}));
        session
    }

    pub fn summary(&self) -> Value {
        let values =
            json!({"title": null, "inbox": {"next-turn": [], "next-step": []}, "todos": null});
        json!({
            "sessionId": self.id, "updatedAt": self.header["createdAt"], "agentAvailable": true,
            "running": self.streamed.is_some(), "cwd": self.header["cwd"],
            "projections": {"kind": "sequenced", "asOfSeq": self.log.len() - 1, "values": values},
        })
    }

    pub fn page(&self, through_seq: &Value) -> Value {
        let records = self.log[..=through_seq.as_u64().unwrap() as usize].join(",");
        serde_json::from_str(&format!(r#"{{"records":[{records}],"hasMore":false}}"#)).unwrap()
    }

    pub fn follow(&mut self, stream: &Rc<Stream>) {
        let mut live = json!({"revision": self.revision});
        if let Some(count) = self.streamed {
            live["activeAttempt"] = json!({"nextIndex": count + 1, "stream": [text_chunks(count)]});
        }
        stream.item(json!({
            "type": "snapshot", "header": self.header, "cursor": self.log.len() - 1,
            "records": self.page(&(self.log.len() - 1).into())["records"], "hasMore": false,
            "projections": self.summary()["projections"], "assistantStream": live,
        }));
        self.followers.push(Rc::downgrade(stream));
    }

    fn send(&self, item: &str) {
        self.followers.iter().filter_map(Weak::upgrade).for_each(|stream| stream.item(item));
    }

    fn event(&mut self, kind: &str, data: Value) {
        let mut event = json!({"type": kind, "seq": self.log.len(), "time": now(), "data": data});
        if kind.ends_with("/message") {
            event["surfaceOp"] = "append".into();
        }
        let record = format!(r#"{{"type":"event","event":{event}}}"#);
        self.send(&record);
        self.log.push(record);
    }

    /// `rest` is the frame's other members.
    fn live(&mut self, kind: &str, rest: impl std::fmt::Display) {
        self.revision += 1;
        let Self { id, turns, revision, .. } = &*self;
        self.send(&format!(
            r#"{{"type":"assistant-stream","frame":{{"type":"{kind}","attemptId":"{id}:{turns}","revision":{revision},{rest}}}}}"#
        ));
    }

    fn chunk(&mut self, index: usize, chunk: impl std::fmt::Display) {
        self.live("chunk", format_args!(r#""index":{index},"time":{},"chunk":{chunk}"#, now()));
    }

    fn open_turn(&mut self, request: &Value) {
        self.turns += 1;
        let (turn, is_first) = (self.turns, self.turns == 1);
        let from_user = |content, source| json!({"content": content, "source": source, "role": "user", "id": unique()});
        let context = |kind, bytes| {
            from_user(
                words(&filler(bytes)),
                json!({"kind": kind, "form": "snapshot", "sections": []}),
            )
        };
        let prompt = from_user(
            request["content"].clone(),
            json!({"kind": "user", "rpcId": request["requestId"]}),
        );
        self.event(
            "agent/inbox/spliced",
            json!({"target": "next-turn", "start": 0, "inserted": [prompt]}),
        );
        self.event("turn/start", json!({"turn": turn}));
        self.event(
            "agent/inbox/spliced",
            json!({"target": "next-turn", "start": 0, "removedCount": 1, "inserted": []}),
        );
        self.event("step/start", json!({"turn": turn, "step": 1}));
        if is_first {
            let source = json!({"kind": "system-prompt"});
            let message = json!({"role": "system", "content": words(&filler(PROMPT_BYTES)), "source": source, "id": unique()});
            self.event("system/message", json!({"turn": 1, "step": 1, "message": message}));
        }
        self.event("user/message", prompt);
        if is_first {
            self.event("user/message", context("runtime-context", CONTEXT_BYTES));
            self.event("user/message", context("time-context", 200));
            let tools =
                json!([{"name": "all", "description": filler(SCHEMA_BYTES), "parameters": {}}]);
            let header = json!({"config": {"provider": PROVIDER, "model": MODEL}, "tools": tools});
            self.event("request/header", json!({"header": header, "reason": "initial"}));
            let route = json!({"provider": PROVIDER, "model": MODEL, "contextWindow": 1_000_000, "systemPromptUpdate": "in-history"});
            self.event("request/context", route);
        }
        self.live(
            "start",
            format!(r#""turn":{turn},"step":1,"startedAfterSeq":{}"#, self.log.len() - 1),
        );
        if is_first {
            self.write_title();
        }
        self.note_delivery();
        self.chunk(0, json!({"type": "block-start", "index": 0, "blockType": "text"}));
        self.streamed = Some(0);
    }

    fn write_title(&mut self) {
        let title =
            |kind| json!({"title": "Scripted title", "messageSeqs": [8], "source": {"kind": kind}});
        self.event("session/title", title("fallback"));
        let request = json!({
            "titleProvider": "first-prompt", "messageSeqs": [8], "route": {"provider": PROVIDER, "model": MODEL},
            "system": filler(600), "messages": [], "maxTokens": 4096, "reasoningEffort": "off",
        });
        self.event("session/title-llm-request", request);
        self.note_delivery();
        self.event("session/title", title("provider"));
    }

    fn note_delivery(&mut self) {
        let data = json!({"sessionId": self.id, "sessionFormatVersion": 4, "throughSeq": self.log.len() - 1});
        self.event("session-log-deepseek/delivery-accepted", data);
    }

    fn close_turn(&mut self) {
        let (count, turn) = (self.streamed.take().unwrap(), self.turns);
        let content = words(&(0..count).map(padded_word).collect::<String>());
        let usage = json!({"inputTokens": 100, "outputTokens": 7, "cacheReadTokens": 20, "totalTokens": 127});
        let replay = json!({"response": {"kind": "deepseek-messages", "version": 1, "model": MODEL}, "blocks": [{"type": "text"}]});
        let closing = [
            json!({"type": "block-end", "index": 0, "block": content[0]}),
            json!({"type": "usage", "usage": usage}),
            json!({"type": "finish", "reason": {"kind": "stop"}, "replayState": replay}),
        ];
        let record = |chunk| json!({"type": "chunk", "time": now(), "chunk": chunk});
        let mut stream = vec![
            record(json!({"type": "block-start", "index": 0, "blockType": "text"})),
            text_chunks(count),
        ];
        for (index, chunk) in (count + 1..).zip(closing) {
            self.chunk(index, &chunk);
            stream.push(record(chunk));
        }
        let source =
            json!({"kind": "model", "provider": PROVIDER, "model": MODEL, "replayState": replay});
        let message =
            json!({"role": "assistant", "content": content, "source": source, "id": unique()});
        self.event(
            "assistant/message",
            json!({"turn": turn, "step": 1, "message": message, "usage": usage, "stream": stream}),
        );
        let outcome = json!({"kind": "committed", "eventType": "assistant/message", "seq": self.log.len() - 1});
        self.live("end", format!(r#""index":{},"outcome":{outcome}"#, count + 4));
        self.event("step/end", json!({"turn": turn, "step": 1}));
        self.event("turn/end", json!({"turn": turn, "reason": {"kind": "completed"}}));
    }
}

pub async fn run_turn(session: Rc<RefCell<Session>>, request: Value, host: web::Data<Host>) {
    let mut numbers =
        text(&request["content"][0]["text"]).split(' ').filter_map(|word| word.parse::<u64>().ok());
    let (count, pause) = (numbers.next().unwrap_or(1) as usize, numbers.next().unwrap_or(0));
    let id = &request["sessionId"];
    host.emit("status", json!([id, true]));
    session.borrow_mut().open_turn(&request);
    host.emit("activity", json!([id, now()]));
    let mut pace = (pause > 0).then(|| tokio::time::interval(Duration::from_millis(pause)));
    for n in 0..count {
        match &mut pace {
            Some(pace) => _ = pace.tick().await,
            // Concurrent answers take turns on the socket.
            None => tokio::task::coop::consume_budget().await,
        }
        let mut session = session.borrow_mut();
        session.chunk(
            n + 1,
            format_args!(r#"{{"type":"text-delta","index":0,"text":"{}"}}"#, padded_word(n)),
        );
        session.streamed = Some(n + 1);
    }
    session.borrow_mut().close_turn();
    host.emit("status", json!([id, false]));
}
