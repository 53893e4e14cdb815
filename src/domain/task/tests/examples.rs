//! Examples of the rules for approvals, cancel, steering and subagents, as tables.
//!
//! Each example begins with one task whose prompt has been sent. A row is something that happens, and
//! everything that the rules then ask for.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{context, incoming, new_task, saying};
use crate::config::Approvals;
use crate::domain::agent::AgentProfile;
use crate::domain::task::{Admission, Call, Conversation, Effect, TaskRecord, Update};
use crate::dsh::event::Event;
use crate::dsh::frames::FollowItem;
use crate::dsh::log::CatchUp;
use crate::dsh::request::Request;
use crate::ids::TaskId;
use crate::time::Timestamp;
use Step::*;

#[derive(Clone, Copy, Debug)]
enum Step {
    /// dsh puts the latest prompt in its queue.
    Queues,
    /// dsh opens a turn, if none is open, and takes what is first in its queue.
    Takes,
    /// dsh drops what is first in its queue.
    Discards,
    /// Someone else's prompt gets a turn.
    ForeignTurn,
    Answers(&'static str),
    /// A turn ends for this reason.
    Ends(&'static str),
    AsksApproval,
    WithdrawsRequest,
    /// The agent calls a subagent, which is named `child`.
    Delegates,
    /// That call returns this text.
    CallReturns(&'static str),
    ChildStarts,
    ChildUsesTool,
    ChildEnds,
    /// The child's report enters dsh's queue.
    ChildReports,
    /// An event of this type whose data is of a shape that no dsh has had.
    Garbled(&'static str),
    CallerSends(&'static str),
    CallerCancels,
    SecondsPass(u64),
}

type Row = (Step, &'static [&'static str]);

const BEGIN: [Row; 2] = [(Queues, &[]), (Takes, &["working"])];

#[test]
fn approvals() {
    let ask: Row = (AsksApproval, &["input-required"]);
    for (approvals, rows) in [
        (
            Approvals::Ask,
            &[ask, (CallerSends("allow"), &["answer allowed-once", "working", "accepted"])][..],
        ),
        (
            Approvals::Ask,
            &[ask, (CallerSends("reject"), &["answer rejected", "working", "accepted"])],
        ),
        (Approvals::Ask, &[ask, (CallerSends("perhaps"), &["refused"])]),
        (
            Approvals::Ask,
            &[ask, (WithdrawsRequest, &["working"]), (CallerSends("allow"), &["refused"])],
        ),
        (
            Approvals::Ask,
            &[
                ask,
                (SecondsPass(59), &[]),
                (SecondsPass(1), &["answer rejected", "audit timeout", "working"]),
            ],
        ),
        (Approvals::Allow, &[(AsksApproval, &["answer allowed-once", "audit approvals"])]),
        (Approvals::Reject, &[(AsksApproval, &["answer rejected", "audit approvals"])]),
    ] {
        play(approvals, &[&BEGIN, rows].concat());
    }
    // The request of someone else's turn is never offered, and is declined once it has waited too long.
    play(
        Approvals::Allow,
        &[
            (ForeignTurn, &[]),
            (Queues, &[]),
            (AsksApproval, &[]),
            (SecondsPass(30), &["answer rejected", "audit timeout"]),
        ],
    );
}

#[test]
fn cancel() {
    for rows in [
        &[
            BEGIN[0],
            BEGIN[1],
            (CallerCancels, &["cancel the turn"]),
            (Ends("aborted"), &["canceled"]),
        ][..],
        // A cancel wins over a turn that ends by itself meanwhile.
        &[
            BEGIN[0],
            BEGIN[1],
            (CallerCancels, &["cancel the turn"]),
            (Ends("completed"), &["canceled"]),
        ],
        // It is repeated until the log shows its effect.
        &[
            BEGIN[0],
            BEGIN[1],
            (CallerCancels, &["cancel the turn"]),
            (SecondsPass(1), &["cancel the turn"]),
        ],
        &[
            BEGIN[0],
            BEGIN[1],
            (CallerCancels, &["cancel the turn"]),
            (CallerSends("more"), &["refused"]),
        ],
        // Someone else's turn is left alone.
        &[
            (ForeignTurn, &[]),
            (Queues, &[]),
            (CallerCancels, &["remove from the queue"]),
            (Discards, &["canceled"]),
        ],
        // A prompt that is on its way is waited for.
        &[(CallerCancels, &[]), (Queues, &["remove from the queue"]), (Discards, &["canceled"])],
        // Someone has stopped the turn in dsh's own UI.
        &[BEGIN[0], BEGIN[1], (Ends("aborted"), &["canceled"])],
    ] {
        play(Approvals::Ask, rows);
    }
}

#[test]
fn steering() {
    let steer: Row = (CallerSends("also this"), &["accepted", "prompt Steer"]);
    for rows in [
        &[
            BEGIN[0],
            BEGIN[1],
            steer,
            (Queues, &[]),
            (Takes, &[]),
            (Ends("completed"), &["completed"]),
        ][..],
        // The task lasts until a turn has taken the message.
        &[
            BEGIN[0],
            BEGIN[1],
            steer,
            (Ends("completed"), &[]),
            (Queues, &[]),
            (Takes, &[]),
            (Ends("completed"), &["completed"]),
        ],
        // It cannot overtake the first prompt.
        &[
            (CallerSends("also this"), &["accepted"]),
            (Queues, &[]),
            (Takes, &["working", "prompt Steer"]),
        ],
        &[
            BEGIN[0],
            BEGIN[1],
            steer,
            (Queues, &[]),
            (Ends("error"), &["remove from the queue"]),
            (Discards, &["failed, with something not delivered"]),
        ],
    ] {
        play(Approvals::Ask, rows);
    }
}

#[test]
fn subagents() {
    let delegate: [Row; 2] = [(Delegates, &["progress", "follow child"]), (ChildStarts, &[])];
    let detach: Row = (CallReturns("started child"), &["progress"]);
    for rows in [
        // In the foreground, the task ends once the child's own stream has ended too.
        &[
            (ChildUsesTool, &["progress"][..]),
            (CallReturns("done"), &["progress"]),
            (Ends("completed"), &[]),
            (ChildEnds, &["unfollow children", "completed"]),
        ][..],
        // In the background, the turn that reads its report is the task's too.
        &[
            detach,
            (Ends("completed"), &[]),
            (ChildEnds, &[]),
            (ChildReports, &[]),
            (Takes, &[]),
            (Answers("all done"), &["text all done"]),
            (Ends("completed"), &["unfollow children", "completed"]),
        ],
        // A report that no turn reads goes to the caller as it is.
        &[
            detach,
            (Ends("completed"), &[]),
            (ChildEnds, &[]),
            (ChildReports, &[]),
            (SecondsPass(2), &["text report", "unfollow children", "completed"]),
        ],
        &[
            detach,
            (Ends("completed"), &[]),
            (CallerCancels, &["interrupt child"]),
            (ChildReports, &["remove from the queue"]),
            (Discards, &["unfollow children", "canceled"]),
        ],
    ] {
        play(Approvals::Ask, &[&BEGIN, &delegate, rows].concat());
    }
}

#[test]
fn events_of_a_changed_shape() {
    for rows in [
        &[
            (Garbled("tool/call"), &[][..]),
            (Answers("fine"), &["text fine"]),
            (Ends("completed"), &["completed"]),
        ][..],
        &[
            (Garbled("assistant/message"), &["progress"]),
            (Ends("completed"), &["completed, with something not delivered"]),
        ],
        &[(Garbled("turn/end"), &["failed"])],
        &[(Garbled("agent/inbox/spliced"), &["cancel the turn"]), (Ends("aborted"), &["failed"])],
    ] {
        play(Approvals::Ask, &[&BEGIN, rows].concat());
    }
}

fn play(approvals: Approvals, rows: &[Row]) {
    let mut player = Player::start(approvals);
    assert_eq!(player.take_effects(), ["accepted", "prompt Queue"]);
    for (index, (step, expected)) in rows.iter().enumerate() {
        player.step(*step);
        assert_eq!(player.take_effects(), *expected, "at row {index} of {rows:#?}");
    }
}

/// Plays dsh, the caller and the session actor. Every call and every write succeeds.
struct Player {
    conversation: Conversation,
    task_id: TaskId,
    now: Timestamp,
    seq: u64,
    turn_open: bool,
    last_prompt: String,
    asked: Vec<String>,
}

impl Player {
    fn start(approvals: Approvals) -> Self {
        let [request_timeout, foreign_request_timeout] = [60, 30].map(Duration::from_secs);
        let agent = AgentProfile {
            approvals,
            request_timeout,
            foreign_request_timeout,
            ..AgentProfile::default()
        };
        let (now, task) = (Timestamp(1), new_task(context("", "c")));
        let mut player = Self {
            conversation: Conversation::new(Arc::new(agent), Vec::new(), now),
            task_id: task.task_id.clone(),
            now,
            seq: 0,
            turn_open: false,
            last_prompt: String::new(),
            asked: Vec::new(),
        };
        let admission = player.conversation.start_task(task, incoming("first")).unwrap();
        player.store(&admission);
        let empty = json!({"header": {"id": ".c", "createdAt": 0}, "records": []}).to_string();
        player.conversation.caught_up(&CatchUp::new(serde_json::from_str(&empty).unwrap(), None));
        player
    }

    fn step(&mut self, step: Step) {
        let call = |name: &str| json!({"callId": "c1", "name": name, "arguments": "{}"});
        let text = |text: &str| json!([{"type": "text", "text": text}]);
        match step {
            Queues => self.enqueue(json!({"kind": "user", "rpcId": self.last_prompt})),
            ChildReports => {
                self.enqueue(json!({"kind": "subagent-settled", "senderSessionId": "child"}))
            }
            Takes => {
                if !std::mem::replace(&mut self.turn_open, true) {
                    self.log("turn/start", json!({}));
                }
                self.splice(json!({"removedCount": 1}));
                self.log("step/start", json!({}));
            }
            Discards => self.splice(json!({"removedCount": 1, "outcome": "discarded"})),
            ForeignTurn => {
                self.enqueue(json!({"kind": "user", "rpcId": "a browser's"}));
                self.step(Takes);
            }
            Answers(answer) => {
                self.log("assistant/message", json!({"message": {"content": text(answer)}}))
            }
            Ends(kind) => {
                self.turn_open = false;
                self.log("turn/end", json!({"reason": {"kind": kind}}));
            }
            AsksApproval => {
                let asked = json!({"id": "a1", "toolName": "bash", "callId": "c1"});
                self.log("approval/asked", asked.clone());
                self.conversation
                    .request(Request::new("approval/request", "r1".into(), asked).unwrap());
            }
            WithdrawsRequest => self.conversation.request_withdrawn("r1"),
            Delegates => {
                self.log("tool/call", call("subagent"));
                self.log("subagent/catalog", json!({"childId": "child"}));
            }
            CallReturns(result) => self.log(
                "tool/result",
                json!({"message": {"toolCallId": "c1", "content": text(result)}}),
            ),
            ChildStarts => self.child_logs("turn/start", json!({})),
            ChildUsesTool => self.child_logs("tool/call", call("bash")),
            ChildEnds => self.child_logs("turn/end", json!({})),
            Garbled(kind) => self.log(kind, json!({"reason": 5})),
            CallerSends(text) => {
                match self.conversation.continue_task(&self.task_id, saying("next", text)) {
                    Ok(admission) => admission.iter().for_each(|admission| self.store(admission)),
                    Err(_) => self.asked.push("refused".into()),
                }
            }
            CallerCancels => self.conversation.cancel(&self.task_id),
            SecondsPass(seconds) => {
                self.now = self.now.plus(Duration::from_secs(seconds));
                self.conversation.set_time(self.now);
                self.conversation.tick(None);
            }
        }
    }

    fn enqueue(&mut self, source: Value) {
        let content = json!([{"type": "text", "text": "report"}]);
        self.splice(json!({"inserted": [{"id": format!("item{}", self.seq), "content": content, "source": source}]}));
    }

    fn splice(&mut self, mut data: Value) {
        (data["target"], data["start"]) = ("next-turn".into(), 0.into());
        self.log("agent/inbox/spliced", data);
    }

    fn log(&mut self, kind: &str, data: Value) {
        let event = self.event(kind, data);
        self.conversation.items(&[FollowItem::Event(Box::new(event))]);
    }

    fn child_logs(&mut self, kind: &str, data: Value) {
        let event = self.event(kind, data);
        self.conversation.child_events(&"child".into(), &[event]);
    }

    fn event(&mut self, kind: &str, data: Value) -> Event {
        self.seq += 1;
        let event = json!({"type": kind, "seq": self.seq, "time": self.now.0, "data": data});
        serde_json::from_str(&event.to_string()).unwrap()
    }

    fn store(&mut self, admission: &Admission) {
        self.asked.push("accepted".into());
        self.conversation.admitted(&self.task_id, &admission.key.message_id, true);
    }

    /// Carries out the effects, and what follows from them. Returns each in words.
    fn take_effects(&mut self) -> Vec<String> {
        while let () = self.conversation.leased()
            && let effects = self.conversation.take_effects()
            && !effects.is_empty()
        {
            for effect in effects {
                let words = self.carry_out(effect);
                self.asked.extend(words);
            }
        }
        std::mem::take(&mut self.asked)
    }

    fn carry_out(&mut self, effect: Effect) -> Option<String> {
        match effect {
            Effect::Save(_) => None,
            Effect::SaveBaseline(_) => {
                self.conversation.baseline_saved(&self.task_id, Ok(()));
                None
            }
            Effect::Replied(admission) => {
                self.store(&admission.unwrap());
                None
            }
            Effect::Prompt(prompt) => {
                self.conversation.prompted(&prompt.request_id, Ok(()));
                self.last_prompt = prompt.request_id;
                Some(format!("prompt {:?}", prompt.mode))
            }
            Effect::Call(call) => {
                self.conversation.called(&call, &Ok(()));
                Some(describe_call(&call))
            }
            Effect::Publish { update: Update::State(change), .. } => {
                Some(describe_state(&change.record))
            }
            Effect::Publish { update: Update::Answer { text, last, .. }, .. } => {
                (!last).then(|| format!("text {text}"))
            }
            Effect::Publish { update: Update::Progress(_), .. } => Some("progress".into()),
            Effect::FollowChild { child_id, .. } => Some(format!("follow {child_id}")),
            Effect::Audit(entry) => Some(format!("audit {}", entry.detail["decidedBy"])),
            Effect::UnfollowChildren => Some("unfollow children".into()),
            other => Some(format!("{other:?}")),
        }
    }
}

fn describe_call(call: &Call) -> String {
    match call {
        Call::CancelTurn => "cancel the turn".into(),
        Call::RemoveQueued { .. } => "remove from the queue".into(),
        Call::InterruptChild { child_id, .. } => format!("interrupt {child_id}"),
        Call::Answer { verdict, .. } => format!("answer {}", json!(verdict).as_str().unwrap()),
        other => format!("{other:?}"),
    }
}

fn describe_state(TaskRecord { task, .. }: &TaskRecord) -> String {
    let lacks =
        task.metadata.contains_key("notDelivered").then_some(", with something not delivered");
    format!("{}{}", task.status.state.label(), lacks.unwrap_or_default())
}
