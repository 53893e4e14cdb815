//! The conversation as the model sees it: the messages that compaction and pruning have left.

use crate::dsh::event::{Body, Event};

/// `events` are a log's message events, in order.
pub fn surviving(events: &[Event]) -> Vec<&Body> {
    let mut surface: Vec<(u64, &Body)> = Vec::new();
    for event in events.iter().filter(|event| event.unreadable.is_none()) {
        let place = |seq| surface.iter().position(|(known, _)| *known == seq);
        // A range is by position, since an earlier summary stands before events older than itself.
        let range = match event.body {
            Body::Replacement(Some(range), _) => match place(range.end_seq) {
                Some(end) => place(range.start_seq).unwrap_or(0).min(end)..end + 1,
                // What it replaces is from before these events.
                None => 0..0,
            },
            _ => surface.len()..surface.len(),
        };
        surface.splice(range, [(event.seq, event.body.content())]);
    }
    surface.into_iter().map(|(_, body)| body).collect()
}
