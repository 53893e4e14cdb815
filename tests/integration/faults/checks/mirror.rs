//! The mirror has one row for each message of a log, no others, and a rollup that adds up.

use super::LOST_TAIL_MS;
use crate::faults::evidence::Evidence;
use crate::support::*;

pub fn problems(session: &str, log: &[Value], evidence: &Evidence) -> Vec<String> {
    let of_session = |row: &&Value| row["session_id"] == session;
    let mut rows: Vec<_> = evidence.rows.iter().filter(of_session).collect();
    let calls: Vec<_> = rows.iter().flat_map(|row| items(&row["tool_calls"])).collect();
    let (mut problems, mut count, mut spent) = (Vec::new(), 0, 0);
    for event in log {
        let (seq, data) = (&event["seq"], &event["data"]);
        let message = match text(&event["type"]) {
            "user/message" => data,
            "assistant/message" => &data["message"],
            "assistant/attempt" => {
                let mut chunks = items(&data["stream"]).iter();
                spent += chunks
                    .rfind(|it| it["chunk"]["type"] == "usage")
                    .map_or(0, |it| tokens(&it["chunk"]["usage"]));
                continue;
            }
            "tool/result" => {
                let is_its_call = |call: &&&Value| call["id"] == data["message"]["toolCallId"];
                if !calls.iter().filter(is_its_call).any(|call| call["result"].is_object()) {
                    problems.push(format!("the result at {seq} is in no row"));
                }
                continue;
            }
            _ => continue,
        };
        (count, spent) = (count + 1, spent + tokens(&data["usage"]));
        let own: Vec<_> =
            rows.extract_if(.., |row| row["metadata"]["id"] == message["id"]).collect();
        let texts = items(&message["content"]).iter().filter(|block| block["type"] == "text");
        if own.len() != 1 {
            problems.push(format!("the message at {seq} has {} rows", own.len()));
        } else if own[0]["content"] != texts.map(|block| text(&block["text"])).collect::<String>() {
            problems.push(format!("the message at {seq} has other text in {}", own[0]));
        }
    }
    // What the relay saw and dsh then forgot was still said and paid for, so it stays.
    for row in rows {
        let time: jiff::Timestamp = format!("{}Z", text(&row["created_at"])).parse().unwrap();
        // The column keeps whole seconds.
        let window = time.as_millisecond() - 1000..=time.as_millisecond() + 1000 + LOST_TAIL_MS;
        if !evidence.dsh_kills.iter().any(|kill| window.contains(kill)) {
            problems.push(format!("no event accounts for {row}"));
        }
        (count, spent) = (count + 1, spent + tokens(&row["tokens"]));
    }
    let rollups = evidence.rollups.iter().filter(of_session);
    let totals: Vec<_> =
        rollups.map(|it| json!([it["message_count"], it["total_tokens"]])).collect();
    if totals != [json!([count, spent])] && !(count == 0 && totals.is_empty()) {
        problems.push(format!("the rollup says {}, not {count} and {spent}", json!(totals)));
    }
    problems
}

fn tokens(usage: &Value) -> u64 {
    let kinds = ["inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens"];
    kinds.iter().filter_map(|kind| usage[kind].as_u64()).sum()
}
