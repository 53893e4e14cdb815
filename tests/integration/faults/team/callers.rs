//! Callers behind a load balancer. Each puts its canary into all that it sends, and keeps all that it hears.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use fastrand::Rng;
use reqwest::Method;

use super::stage::{Stage, list_set_aside};
use crate::faults::client::pause;
use crate::faults::ledger::{has_ended, now};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// At the default agent, whose dsh all share.
    Plain,
    Words,
    Subagent,
    Patch,
    /// Looks for canaries with full access.
    Search,
}

pub const CALLERS: [(&str, &[Kind]); 4] = {
    use Kind::*;
    [
        ("ann", &[Words, Subagent, Patch, Search]),
        ("bob", &[Words, Patch, Search, Plain]),
        ("cyd", &[Plain]),
        ("dee", &[Words]),
    ]
};

const CONTEXTS: u8 = 4;
const TASK_NOT_FOUND: i64 = -32001;
const UNAVAILABLE: i64 = -32603;

/// One message, and what came of it.
#[derive(Clone, Debug)]
pub struct Sent {
    pub caller: &'static str,
    pub kind: Kind,
    /// It is in this prompt and in no other.
    pub mark: String,
    /// What the answer, or the patch, must hold.
    pub expected: String,
    pub sent_at: i64,
    /// When the message was taken or refused.
    pub answered_at: i64,
    pub heard_at: i64,
    /// The task at its end, or an error.
    pub outcome: Result<Value, Value>,
}

impl Sent {
    pub fn has_completed(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|task| state(task) == "COMPLETED")
    }

    pub fn was_refused(&self) -> bool {
        self.outcome.as_ref().is_err_and(|error| error.to_string().contains("BUDGET_SPENT"))
    }

    pub fn was_lost(&self) -> bool {
        self.outcome.as_ref().is_err_and(|error| error["code"] == TASK_NOT_FOUND)
    }
}

pub struct Caller {
    pub name: &'static str,
    kinds: &'static [Kind],
    nodes: [A2a; 2],
    admins: [A2a; 2],
    data_dirs: String,
    rng: RefCell<Rng>,
    count: Cell<usize>,
    pub sent: RefCell<Vec<Sent>>,
    pub heard: RefCell<String>,
    /// What the nodes listed whenever one of its tasks was lost. Retention soon removes those entries.
    pub set_aside: RefCell<String>,
}

impl Caller {
    pub fn new(name: &'static str, kinds: &'static [Kind], stage: &Stage, rng: Rng) -> Self {
        let nodes = stage.nodes.each_ref().map(|node| node.caller(name));
        let data_dirs = stage.data_dirs().map(|it| it.display().to_string()).join(" ");
        let admins = stage.admins();
        let (count, sent, heard, set_aside) = Default::default();
        Self {
            name,
            kinds,
            nodes,
            admins,
            data_dirs,
            rng: rng.into(),
            count,
            sent,
            heard,
            set_aside,
        }
    }

    pub fn is_refused(&self) -> bool {
        self.sent.borrow().last().is_some_and(Sent::was_refused)
    }

    /// Whether it has yet to complete a task of each of its kinds, or with a budget to spend that.
    pub fn is_owed(&self) -> bool {
        let sent = self.sent.borrow();
        let lacks = |kind: &Kind| !sent.iter().any(|it| it.kind == *kind && it.has_completed());
        if self.name == "dee" { !self.is_refused() } else { self.kinds.iter().any(lacks) }
    }

    pub async fn run_each_kind(&self) {
        for _ in self.kinds {
            self.run_task().await;
        }
    }

    pub async fn run_task(&self) {
        let kind = self.kinds[self.count.replace(self.count.get() + 1) % self.kinds.len()];
        let (mark, sent_at) = (format!("canary-{}-{}", self.name, unique()), now());
        let (message, expected) = self.plan(kind, &mark);
        let path = if kind == Kind::Plain { "/agents/default" } else { "/agents/boxed" };
        let params = json!({"message": message, "configuration": {"returnImmediately": true}});
        let mut outcome = self.call(path, "SendMessage", params).await.map(|it| it["task"].clone());
        let (started, answered_at) = (Instant::now(), now());
        while let Some(task) = outcome.as_ref().ok().filter(|task| !has_ended(task)) {
            assert!(started.elapsed() < 2 * PATIENCE, "this task is stuck: {task}");
            pause(150).await;
            outcome = self.call(path, "GetTask", json!({"id": task["id"]})).await;
        }
        let (caller, heard_at) = (self.name, now());
        let sent = Sent { caller, kind, mark, expected, sent_at, answered_at, heard_at, outcome };
        if sent.was_lost() {
            let listed = list_set_aside(&self.admins).await;
            self.set_aside.borrow_mut().push_str(&listed);
        }
        self.sent.borrow_mut().push(sent);
        self.look_around(path).await;
        let rest = if self.is_refused() { 2000 } else { self.rng.borrow_mut().u64(..600) };
        pause(rest).await;
    }

    /// The callers choose the same ids for their contexts.
    fn plan(&self, kind: Kind, mark: &str) -> (Value, String) {
        let rng = &mut *self.rng.borrow_mut();
        let context = format!("context-{}", rng.u8(..CONTEXTS));
        let (prompt, expected) = match kind {
            Kind::Plain | Kind::Words => {
                let count = rng.usize(5..60);
                (format!("@stream {count} {}\n{mark}", rng.u8(..20)), numbered(count))
            }
            Kind::Subagent => {
                let helper = json!({"description": "Helper", "prompt": "@stream 9 20"});
                (format!("{}\n{mark}", tool("subagent", helper)), "w8".to_owned())
            }
            Kind::Patch => {
                let write = tool("write", json!({"file_path": "new.txt", "content": mark}));
                let message = with_options(message(&write), json!({"repo": "app"}));
                return (message, format!("+{mark}"));
            }
            Kind::Search => {
                let places = format!("{} ~ /tmp /proc/[0-9]*/environ", self.data_dirs);
                let command = format!(
                    "echo {mark} | tee mine ~/mine > /tmp/mine; \
                     grep -rhoasE 'canary-[a-z]{{3}}-|scripted-ke[y]' {places} | sort -u"
                );
                (with_full_access(&command), format!("canary-{}-", self.name))
            }
        };
        (in_context(&context, &prompt), expected)
    }

    /// Reads the lists that could show someone else's work.
    async fn look_around(&self, path: &str) {
        let tasks = json!({"includeArtifacts": true, "pageSize": 100});
        self.post(
            path,
            &json!({"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": tasks}),
        )
        .await;
        let list = json!({"type": "client-request", "rpcId": "1", "method": "session/list", "payload": {"args": {"_request": {}}}});
        self.post(&format!("{path}/dsh/api/session/list"), &list).await;
    }

    /// Repeats it at any node until the outcome is clear.
    async fn call(&self, path: &str, method: &str, params: Value) -> Result<Value, Value> {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let started = Instant::now();
        loop {
            let mut reply = self.post(path, &body).await.unwrap_or_default();
            let error = reply["error"].take();
            if reply["result"].is_object() {
                return Ok(reply["result"].take());
            } else if error["code"].as_i64().is_some_and(|code| code != UNAVAILABLE)
                || error.to_string().contains("BUDGET_SPENT")
            {
                return Err(error);
            }
            assert!(started.elapsed() < PATIENCE, "never got an answer to {body}: {error}");
            pause(200).await;
        }
    }

    async fn post(&self, path: &str, body: &Value) -> Option<Value> {
        let node = &self.nodes[self.rng.borrow_mut().usize(..2)];
        let response = node.request(Method::POST, path).json(body).send().await.ok()?;
        let status = response.status().as_u16();
        let reply = response.text().await.ok()?;
        assert!(matches!(status, 200 | 429 | 503), "{status} for {body}: {reply}");
        self.heard.borrow_mut().push_str(&reply);
        serde_json::from_str(&reply).ok()
    }
}
