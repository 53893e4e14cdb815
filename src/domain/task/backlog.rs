//! The updates that wait for one reader.
//!
//! Text that is waiting is merged, so a reader who stalls costs one copy of the answer. Thoughts and
//! tool events do not merge so well, and past a budget the oldest are dropped: A2A lets a reader miss
//! status messages. Answer text, files and states are never dropped.

use std::collections::VecDeque;

use super::update::{Kind, Update};

/// For thoughts and tool events.
const BUDGET_BYTES: usize = 4 << 20;
/// What an update weighs beyond its text.
const OVERHEAD_BYTES: usize = 512;

#[derive(Debug, Default)]
pub struct Backlog {
    updates: VecDeque<Update>,
    droppable_bytes: usize,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.updates.is_empty()
    }

    /// Returns how many older updates were dropped to make room.
    pub fn push(&mut self, update: Update) -> usize {
        self.merge(update);
        if self.droppable_bytes <= BUDGET_BYTES {
            return 0;
        }
        // Going down to half keeps the cost of rebuilding constant per update.
        let mut surplus = std::mem::take(&mut self.droppable_bytes) - BUDGET_BYTES / 2;
        let mut dropped = 0;
        let mut waiting = std::mem::take(&mut self.updates);
        let newest = waiting.pop_back().filter(|update| match update {
            Update::StatusText { kind: Kind::Thought, text, .. } => text.len() <= BUDGET_BYTES,
            _ => true,
        });
        for update in waiting {
            match droppable_weight(&update) {
                weight if weight > 0 && surplus > 0 => {
                    surplus = surplus.saturating_sub(weight);
                    dropped += 1;
                }
                _ => self.merge(update),
            }
        }
        match newest {
            Some(update) => self.merge(update),
            None => dropped += 1,
        }
        dropped
    }

    pub fn pop(&mut self) -> Option<Update> {
        let update = self.updates.pop_front()?;
        self.droppable_bytes -= droppable_weight(&update);
        Some(update)
    }

    fn merge(&mut self, update: Update) {
        use Update::{Answer, StatusText};
        if let Answer { append: false, .. } = update {
            self.updates.retain(|waiting| !matches!(waiting, Answer { .. }));
        }
        match (self.updates.back_mut(), &update) {
            (Some(Answer { text, last, .. }), Answer { text: more, last: now_last, .. }) => {
                text.push_str(more);
                *last = *now_last;
            }
            (
                Some(StatusText { message_id, text, kind }),
                StatusText { message_id: id, text: more, .. },
            ) if message_id == id => {
                text.push_str(more);
                self.droppable_bytes += if *kind == Kind::Thought { more.len() } else { 0 };
            }
            _ => {
                self.droppable_bytes += droppable_weight(&update);
                self.updates.push_back(update);
            }
        }
    }
}

fn droppable_weight(update: &Update) -> usize {
    match update {
        Update::StatusText { kind: Kind::Thought, text, .. } => text.len() + OVERHEAD_BYTES,
        Update::Progress(progress) => progress.weight + OVERHEAD_BYTES,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(text: &str, append: bool) -> Update {
        Update::Answer { text: text.into(), append, last: false }
    }

    fn drain(mut backlog: Backlog) -> Vec<Update> {
        std::iter::from_fn(|| backlog.pop()).collect()
    }

    #[test]
    fn a_replacement_supersedes_the_text_that_was_waiting() {
        let mut backlog = Backlog::default();
        for update in
            [answer("lost ", true), answer("words", true), answer("", false), answer("new", true)]
        {
            backlog.push(update);
        }
        assert_eq!(drain(backlog), [answer("new", false)]);
    }

    #[test]
    fn a_stalled_reader_holds_the_whole_answer_and_a_bounded_rest() {
        let mut backlog = Backlog::default();
        let mut dropped = 0;
        for _ in 0..50_000 {
            dropped += backlog.push(answer("x", true));
            dropped += backlog.push(Update::not_delivered(&"y".repeat(1000)));
            assert!(backlog.droppable_bytes <= BUDGET_BYTES);
            assert!(backlog.updates.len() <= 2 * BUDGET_BYTES / OVERHEAD_BYTES);
        }
        let updates = drain(backlog);
        let length =
            |update: &Update| if let Update::Answer { text, .. } = update { text.len() } else { 0 };
        assert_eq!(updates.iter().map(length).sum::<usize>(), 50_000);
        assert_eq!(updates.iter().filter(|update| length(update) == 0).count() + dropped, 50_000);
    }

    #[test]
    fn an_endless_thought_is_bounded_too() {
        let mut backlog = Backlog::default();
        for _ in 0..1000 {
            let text = "z".repeat(10_000);
            backlog.push(Update::StatusText { kind: Kind::Thought, message_id: "m".into(), text });
            assert!(backlog.droppable_bytes <= BUDGET_BYTES + OVERHEAD_BYTES);
        }
    }
}
