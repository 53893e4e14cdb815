//! Each turn, model call, tool call and approval in a log's finished turns has one span, in a tree.

use crate::faults::evidence::Evidence;
use crate::support::*;

pub fn problems(session: &str, log: &[Value], evidence: &Evidence) -> Vec<String> {
    let all = evidence.spans.values();
    let spans: Vec<_> = all.filter(|span| span.attributes["session.id"] == session).collect();
    let finished = log.iter().rposition(|event| event["type"] == "turn/end").unwrap_or(0);
    let expected: Vec<_> = log[..finished].iter().filter_map(expected_span).collect();
    let mut problems = Vec::new();
    for wanted @ (name, time) in &expected {
        // A model call is logged when it ends, and the others when they start.
        let is_then =
            |span: &Span| *time == if *name == "llm-call" { span.end } else { span.start };
        let found: Vec<_> =
            spans.iter().filter(|it| it.name.starts_with(name) && is_then(it)).collect();
        if found.len() != expected.iter().filter(|other| *other == wanted).count() {
            problems.push(format!("the {name} at {time} has {} spans", found.len()));
        }
        for span in found {
            let parent = evidence.spans.get(&span.parent).filter(|it| it.trace == span.trace);
            if *name != "dsh-turn" && parent.is_none() {
                problems.push(format!("the {name} at {time} has no parent"));
            }
            let children = spans.iter().filter(|child| child.parent == span.id);
            if *name == "llm-call" && !children.map(|child| &child.name).eq(["llm-request"]) {
                problems.push(format!("the {name} at {time} lacks its one llm-request"));
            }
        }
    }
    problems
}

/// How its name begins, and its time.
fn expected_span(event: &Value) -> Option<(&'static str, u64)> {
    let name = match text(&event["type"]) {
        "turn/start" => "dsh-turn",
        "assistant/message" | "assistant/attempt" => "llm-call",
        "tool/call" => "tool:",
        "approval/asked" => "approval:",
        _ => return None,
    };
    Some((name, event["time"].as_u64().unwrap()))
}
