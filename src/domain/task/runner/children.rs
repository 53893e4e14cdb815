//! Follows a task's subagents, at any depth, and forwards their tool events.

use super::Runner;
use crate::domain::task::activity::Activity;
use crate::domain::task::effect::{Effect, Start};
use crate::domain::task::entry::Entry;
use crate::domain::task::environment::Environment;
use crate::domain::task::update::{ChildSource, Update};
use crate::dsh::Address;
use crate::dsh::event::{Body, Event};
use crate::dsh::log::LogState;
use crate::ids::SessionId;

#[derive(Debug)]
pub struct Subagent {
    source: ChildSource,
    since: i64,
    log: LogState,
    activity: Activity,
    feed: Feed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Feed {
    Closed,
    Opening,
    Open,
    /// dsh will not show this child, as with an agent that is no dsh session.
    Refused,
}

impl Runner {
    /// Each agent that works for the task, by its session's id.
    pub(super) fn activities<'a>(
        &'a self,
        root: &'a SessionId,
    ) -> impl Iterator<Item = (&'a SessionId, &'a Activity)> {
        let children = self.children.iter().map(|(id, child)| (id, &child.activity));
        std::iter::once((root, &self.fold.activity)).chain(children)
    }

    pub(super) fn parent_of(&self, child_id: &SessionId) -> Option<&SessionId> {
        Some(&self.children.get(child_id)?.source.parent_session_id)
    }

    pub(super) fn follow_children(&mut self, entry: &Entry, env: &mut Environment) {
        let root = &entry.stored().context.session_id;
        let mut found = Vec::new();
        for (parent_id, activity) in self.activities(root) {
            // A child that writes to its parent lists it as one whom it has woken.
            let is_new = |id: &SessionId| id != root && !self.children.contains_key(id);
            found.extend(activity.children.iter().filter(|child| is_new(&child.id)).map(|child| {
                Subagent {
                    source: ChildSource {
                        session_id: child.id.clone(),
                        agent_id: child.id.clone(),
                        parent_session_id: parent_id.clone(),
                        parent_call_id: child.call_id.clone(),
                    },
                    since: child.since,
                    log: LogState::default(),
                    activity: Activity::default(),
                    feed: Feed::Closed,
                }
            }));
        }
        self.children
            .extend(found.into_iter().map(|child| (child.source.session_id.clone(), child)));
        for (id, child) in self.children.iter_mut().filter(|(_, child)| child.feed == Feed::Closed)
        {
            child.feed = Feed::Opening;
            let address = Address::child(&child.source.parent_session_id, id);
            let start =
                Start::Since(child.log.position.as_ref().map_or(child.since, |last| last.time));
            env.effects.push(Effect::FollowChild { child_id: id.clone(), address, start });
        }
    }

    pub fn child_events(
        &mut self,
        entry: &Entry,
        child_id: &SessionId,
        events: &[Event],
        env: &mut Environment,
    ) {
        // The delegating call's result, if it is in by now, settles which call that was.
        let root = &entry.stored().context.session_id;
        let listed = self
            .activities(root)
            .flat_map(|(_, agent)| &agent.children)
            .find(|c| c.id == *child_id);
        let call_id = listed.map(|child| child.call_id.clone());
        let Some((child, call_id)) = self.children.get_mut(child_id).zip(call_id) else { return };
        child.source.parent_call_id = call_id;
        child.feed = Feed::Open;
        let (mut updates, mut presented) = (Vec::new(), Vec::new());
        for event in events {
            if child.log.has_seen(event) || event.time < child.since {
                continue;
            }
            child.log.advance(event);
            child.activity.settle(event);
            if let Body::Presented(files) = &event.body {
                presented
                    .push(((format!("{child_id}-{}", event.seq), event.time), files.files.clone()));
            }
            let tool = child.activity.start(event).filter(|_| event.time >= self.restored_at.0);
            updates.extend(tool.map(|tool| Update::tool(&tool, Some(child.source.clone()))));
        }
        for (place, files) in presented {
            self.present(entry, place, files, env);
        }
        for update in updates {
            self.publish_progress(entry, update, env);
        }
    }

    pub fn child_lost(&mut self, child_id: &SessionId, refused: bool) {
        if let Some(child) =
            self.children.get_mut(child_id).filter(|child| child.feed != Feed::Refused)
        {
            child.feed = if refused { Feed::Refused } else { Feed::Closed };
        }
    }

    /// Streams are not ordered among themselves, so a child's last events can trail its report.
    pub(super) fn children_are_drained(&self) -> bool {
        self.children.values().all(|child| match child.feed {
            Feed::Open => !child.log.turn_open,
            feed => feed == Feed::Refused,
        })
    }
}
