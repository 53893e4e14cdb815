//! Feeds the conversation streams recorded from a real dsh, with the link lost and the relay
//! restarted at any points, and expects the task of an undisturbed run.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{RECORDINGS, context, incoming, new_task};
use crate::a2a::{Task, TaskState};
use crate::domain::task::update::Kind;
use crate::domain::task::*;
use crate::dsh::frames::FollowItem;
use crate::dsh::log::CatchUp;
use crate::ids::TaskId;
use crate::json::mend_surrogates;
use crate::time::Timestamp;

#[derive(Clone, Copy, Debug)]
enum Segment {
    Live(usize),
    /// These items are missed, and a snapshot follows.
    Gap(usize),
    /// The same, and everything in memory is lost too.
    Restart(usize),
}

/// The session actor's part, and that of a subscriber who was there from the start.
struct Rig {
    conversation: Conversation,
    lines: Vec<String>,
    stored: Arc<TaskRecord>,
    answer: String,
    thoughts: String,
    tool_events: usize,
    prompts: usize,
}

impl Rig {
    fn new(recording: &str) -> Self {
        let mut conversation = Conversation::new(Arc::default(), Vec::new(), Timestamp(0));
        let stored =
            conversation.start_task(new_task(context("", "c")), incoming("m")).unwrap().record;
        conversation.admitted(&stored.task.id, "m", true);
        let request_id = &stored.run.as_ref().unwrap().inputs[0].request_id;
        let recording =
            mend_surrogates(recording).replace("\"REQUEST\"", &json!(request_id).to_string());
        let lines = recording.lines().map(str::to_owned).collect();
        let (answer, thoughts) = Default::default();
        let mut rig =
            Self { conversation, lines, stored, answer, thoughts, tool_events: 0, prompts: 0 };
        rig.snapshot(1);
        rig
    }

    /// Hands over the snapshot that dsh would give after the first `count` items.
    fn snapshot(&mut self, count: usize) {
        let mut items =
            self.lines[..count].iter().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let mut snapshot = items.next().unwrap();
        for item in items {
            let (event, frame) = (&item["event"], &item["frame"]);
            if event["type"] == "agent/inbox/spliced" {
                let splice = &event["data"];
                let queue = &mut snapshot["projections"]["values"]["inbox"]
                    [splice["target"].as_str().unwrap()];
                let [start, removed] =
                    ["start", "removedCount"].map(|key| splice[key].as_u64().unwrap_or(0) as usize);
                let inserted = splice["inserted"].as_array().unwrap().clone();
                queue.as_array_mut().unwrap().splice(start..start + removed, inserted);
            }
            let attempt = &mut snapshot["assistantStream"]["activeAttempt"];
            match frame["type"].as_str() {
                Some("start") => *attempt = json!({"nextIndex": 0, "stream": []}),
                Some("chunk") => {
                    attempt["nextIndex"] = (frame["index"].as_u64().unwrap() + 1).into();
                    let kind =
                        frame["chunk"]["type"].as_str().unwrap().replace("-delta", "-chunks");
                    let record = json!({"type": kind, "texts": [frame["chunk"]["text"].as_str().unwrap_or("")]});
                    attempt["stream"].as_array_mut().unwrap().push(record);
                }
                Some(_) => {}
                None => {
                    if event["type"] == "assistant/message" || event["type"] == "assistant/attempt"
                    {
                        *attempt = Value::Null;
                    }
                    snapshot["records"].as_array_mut().unwrap().push(item);
                }
            }
        }
        let FollowItem::Snapshot(snapshot) = FollowItem::parse(&snapshot.to_string()).unwrap()
        else {
            panic!()
        };
        let from = if let Start::After(position) = self.conversation.follow_from() {
            Some(position)
        } else {
            None
        };
        self.conversation.caught_up(&CatchUp::new(*snapshot, from.as_ref()));
        self.carry_out_effects();
    }

    fn carry_out_effects(&mut self) {
        self.conversation.leased();
        let effects = self.conversation.take_effects();
        let any = !effects.is_empty();
        for effect in effects {
            match effect {
                Effect::Save(record) => self.stored = record,
                Effect::SaveBaseline(record) => {
                    self.conversation.baseline_saved(&record.task.id, Ok(()));
                    self.stored = record;
                }
                Effect::Prompt(prompt) => {
                    self.prompts += 1;
                    self.conversation.prompted(&prompt.request_id, Ok(()));
                }
                Effect::FollowChild { child_id, .. } => {
                    self.conversation.child_events(&child_id, &[])
                }
                Effect::Publish { update, .. } => match update {
                    Update::Answer { text, append: true, .. } => self.answer.push_str(&text),
                    Update::Answer { text, .. } => self.answer = text,
                    Update::StatusText { kind: Kind::Thought, text, .. } => {
                        self.thoughts.push_str(&text)
                    }
                    Update::Progress(_) => self.tool_events += 1,
                    _ => {}
                },
                Effect::UnfollowChildren => {}
                other => panic!("nothing in these recordings calls for {other:?}"),
            }
        }
        if any {
            self.carry_out_effects();
        }
    }

    fn play(mut self, segments: &[Segment]) -> Self {
        let mut at = 1;
        for &segment in segments.iter().chain(&[Segment::Live(usize::MAX / 2)]) {
            let (Segment::Live(count) | Segment::Gap(count) | Segment::Restart(count)) = segment;
            let end = (at + count).min(self.lines.len());
            match segment {
                Segment::Live(_) => {
                    let items: Vec<_> =
                        self.lines[at..end].iter().map(|l| FollowItem::parse(l).unwrap()).collect();
                    self.conversation.items(&items);
                    self.carry_out_effects();
                }
                Segment::Gap(_) => {
                    self.conversation.lost();
                    self.snapshot(end);
                }
                Segment::Restart(_) => {
                    let stored: TaskRecord = serde_json::from_value(json!(self.stored)).unwrap();
                    let unfinished = Vec::from_iter(stored.run.is_some().then_some(stored));
                    self.conversation = Conversation::new(Arc::default(), unfinished, Timestamp(0));
                    self.snapshot(end);
                }
            }
            at = end;
        }
        self
    }

    /// The stored task, without the ids that are new in each run.
    fn task(&self) -> Task {
        let mut task = Task { id: TaskId::default(), ..self.stored.task.clone() };
        for message in
            task.history.iter_mut().map(std::sync::Arc::make_mut).chain(&mut task.status.message)
        {
            (message.task_id, message.message_id) = Default::default();
        }
        task
    }
}

fn stored_answer(task: &Task) -> &str {
    task.artifacts.first().and_then(|answer| answer.parts[0].as_text()).unwrap_or_default()
}

#[test]
fn an_undisturbed_run_gives_the_scripted_answer() {
    for (recording, state, ending) in RECORDINGS {
        let task = Rig::new(recording).play(&[Segment::Live(1); 300]).task();
        assert_eq!(task.status.state, state);
        assert!(
            stored_answer(&task).ends_with(ending) && !stored_answer(&task).contains("lost"),
            "{task:?}"
        );
    }
}

#[test]
fn a_log_that_lost_our_turn_fails_the_task_and_one_that_lost_only_our_prompt_gets_it_again() {
    let mut begun = Rig::new(RECORDINGS[0].0);
    let items: Vec<_> =
        begun.lines[1..8].iter().map(|line| FollowItem::parse(line).unwrap()).collect();
    let mut queued = Rig::new(RECORDINGS[0].0);
    let prompt = [FollowItem::parse(&queued.lines[1]).unwrap()];
    for (rig, seen) in [(&mut begun, &items[..]), (&mut queued, &prompt)] {
        rig.conversation.items(seen);
        rig.conversation.lost();
        rig.snapshot(1);
    }
    assert_eq!((begun.task().status.state, begun.prompts), (TaskState::Failed, 1));
    assert_eq!((queued.task().status.state, queued.prompts), (TaskState::Submitted, 2));
}

fn segment() -> impl Strategy<Value = Segment> {
    prop_oneof![
        3 => (1..12usize).prop_map(Segment::Live),
        2 => (1..25usize).prop_map(Segment::Gap),
        1 => (1..25usize).prop_map(Segment::Restart),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(41241),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_split_into_live_parts_gaps_and_snapshots_gives_the_same_task(
        recording in 0..RECORDINGS.len(),
        segments in prop::collection::vec(segment(), 1..16),
    ) {
        let undisturbed = Rig::new(RECORDINGS[recording].0).play(&[]);
        let split = Rig::new(RECORDINGS[recording].0).play(&segments);
        let task = split.task();
        prop_assert_eq!(&task, &undisturbed.task());
        prop_assert_eq!(split.prompts, 1);
        prop_assert_eq!(&split.answer, stored_answer(&task));
        // No subscriber outlives a restart, and only the answer is told again after one.
        if !segments.iter().any(|segment| matches!(segment, Segment::Restart(_))) {
            prop_assert_eq!(split.thoughts, undisturbed.thoughts);
            prop_assert_eq!(split.tool_events, undisturbed.tool_events);
        }
    }
}
