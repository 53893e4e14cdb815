//! How dsh's approvals and questions are put to a caller, and how the caller's reply is read.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::a2a::{A2aError, Message, Part, Task, TaskState};
use crate::config::Style;
use crate::dsh::request::{Answer, Approval, Ask, Decision, Question, Request, Verdict};
use crate::ids::TaskId;

/// The parts of the `input-required` message, and its `dshAgent.reason`.
pub fn present(request: &Request, style: Style) -> (Vec<Part>, &'static str) {
    let data = Part::data(request);
    match &request.ask {
        Ask::Approval(_) if style == Style::Plugin => (vec![data], "approval"),
        Ask::Approval(_) => (vec![data, Part::text(in_words(request))], "approval"),
        Ask::Questions { questions } => {
            let text = match (questions.len(), style) {
                (1, Style::Standard) => in_words(request),
                _ => format!("{}\nReply with one data part: {}", subject(request), shape(request)),
            };
            (vec![data, Part::text(text)], "question")
        }
    }
}

/// The request that [`present`] has put in the task's status.
pub fn waiting(task: &Task) -> Option<Request> {
    let message =
        task.status.message.as_ref().filter(|_| task.status.state == TaskState::InputRequired)?;
    message.parts.iter().find_map(|part| Request::deserialize(part.as_data()?).ok())
}

/// What is asked.
pub fn subject(request: &Request) -> String {
    match &request.ask {
        Ask::Approval(approval @ Approval { tool_name, reason, .. }) => {
            let reason = reason.as_ref().map(|it| format!(" ({})", it.replace(['\n', '\r'], " ")));
            let opening =
                format!("The agent asks to run {tool_name}{}.", reason.unwrap_or_default());
            // As a code block, so that Markdown shows it as it is, and no line passes for the relay's own words.
            let subject = approval.subject().unwrap_or_default();
            let lines = subject.lines().flat_map(|line| line.split('\r'));
            let block: String = lines.map(|line| format!("\n    {line}")).collect();
            if block.is_empty() { opening } else { format!("{opening}\n{block}\n") }
        }
        Ask::Questions { questions } => Vec::from_iter(questions.iter().map(describe)).join("\n"),
    }
}

/// What is asked, and how to reply so that [`from_words`] can read it.
pub fn in_words(request: &Request) -> String {
    let advice = match &request.ask {
        Ask::Approval(_) => r#"Reply "allow" or "reject"."#,
        Ask::Questions { questions } => match questions.as_slice() {
            [only] if only.options.is_empty() => "Reply with your answer.",
            [_] => "Reply with an option's label, or in your own words.",
            _ => "Reply with one line for each question, in order.",
        },
    };
    format!("{}\n{advice}", subject(request))
}

/// For a caller who has only text. `None` if it is unclear.
pub fn from_words(request: &Request, text: &str) -> Option<Verdict> {
    let Ask::Questions { questions } = &request.ask else {
        return decision_in(text).map(Verdict::Approval);
    };
    let mut lines: Vec<_> = if questions.len() == 1 { vec![text] } else { text.lines().collect() };
    lines.retain(|line| !line.trim().is_empty());
    let answers = questions.iter().zip(&lines).map(|(it, line)| answer_from_text(it, line.trim()));
    (lines.len() == questions.len()).then(|| Verdict::Answers { answers: answers.collect() })
}

/// A reply that names its request, so that it can answer no later one.
pub fn message(task_id: &TaskId, request_id: &str, verdict: &Verdict) -> Message {
    let data = match verdict {
        Verdict::Approval(outcome) => json!({ "requestId": request_id, "outcome": outcome }),
        Verdict::Answers { answers } => json!({ "requestId": request_id, "answers": answers }),
    };
    Message { task_id: task_id.clone(), parts: vec![Part::data(data)], ..Message::default() }
}

pub fn comes_first(waiting: &TaskId) -> A2aError {
    let problem = format!("its task {waiting} waits for a reply; reply to that or cancel it first");
    A2aError::params("message.contextId", problem)
}

pub fn describe(question: &Question) -> String {
    let options = question.options.iter().map(|option| match &option.description {
        Some(description) => format!("- {}: {description}", option.label),
        None => format!("- {}", option.label),
    });
    let lines =
        question.detail.clone().into_iter().chain([question.question.clone()]).chain(options);
    lines.collect::<Vec<_>>().join("\n")
}

/// The data that would answer `request`.
fn shape(request: &Request) -> String {
    let id = Value::from(request.request_id.as_str());
    match request.ask {
        Ask::Approval(_) => {
            format!(r#"{{"requestId":{id},"outcome":"allowed-once" or "rejected"}}"#)
        }
        Ask::Questions { .. } => {
            format!(
                r#"{{"requestId":{id},"answers":[{{"id":…,"selected":[label],"custom":text}}]}}"#
            )
        }
    }
}

/// What settles `request` when nobody answers it.
pub fn decline(request: &Request) -> Verdict {
    decline_with(
        request,
        "Nobody answered. Go on without an answer, or stop and say what you need.",
    )
}

/// What settles `request` when nobody is there to be asked.
pub fn decline_unattended(request: &Request) -> Verdict {
    let advice = "This task is unattended, so nobody will answer any question. Use your own judgement \
                  and say what you assumed, or stop and say what you need.";
    decline_with(request, advice)
}

fn decline_with(request: &Request, advice: &str) -> Verdict {
    match &request.ask {
        Ask::Approval(_) => Verdict::Approval(Decision::Rejected),
        Ask::Questions { questions } => {
            let skip = |q: &Question| Answer {
                id: q.id.clone(),
                selected: vec![],
                custom: Some(advice.into()),
            };
            Verdict::Answers { answers: questions.iter().map(skip).collect() }
        }
    }
}

/// Whether the message holds the data of a reply, and so must not be taken for a prompt.
pub fn has_reply_data(message: &Message) -> bool {
    let has = |data: &Value, key| data.get(key).is_some();
    let mut data = message.parts.iter().filter_map(Part::as_data);
    data.any(|data| has(data, "requestId") && (has(data, "outcome") || has(data, "answers")))
}

/// The error for a reply that is late, or repeated.
pub fn nothing_waits() -> A2aError {
    A2aError::params("message.parts", "this looks like a reply, but no request is waiting for one")
}

/// Whether a message that names no task can only be meant as the reply to that task's `request`.
pub fn is_unmistakable(task_id: &TaskId, request: &Request, message: &Message) -> bool {
    let mut data = message.parts.iter().filter_map(Part::as_data);
    message.reference_task_ids.iter().any(|id| *task_id == **id)
        || data.any(|data| data["requestId"] == *request.request_id)
        || match read(request, message, Style::Standard) {
            Ok(Verdict::Approval(_)) => true,
            Ok(Verdict::Answers { answers }) => {
                answers.iter().all(|answer| answer.custom.is_none())
            }
            Err(_) => false,
        }
}

pub fn decision_in(text: &str) -> Option<Decision> {
    let word = text.trim_matches(|c: char| c.is_whitespace() || ".!\"'".contains(c)).to_lowercase();
    match word.as_str() {
        "allow" | "allowed" | "allowed-once" | "approve" | "approved" | "yes" | "y" => {
            Some(Decision::AllowedOnce)
        }
        "reject" | "rejected" | "deny" | "denied" | "no" | "n" => Some(Decision::Rejected),
        _ => None,
    }
}

pub fn read(request: &Request, message: &Message, style: Style) -> Result<Verdict, A2aError> {
    let plain =
        style == Style::Standard && message.parts.iter().all(|part| part.as_text().is_some());
    let verdict = match (message.parts.as_slice(), &request.ask) {
        ([part], _) if let Some(data) = part.as_data() => from_data(request, data),
        (_, Ask::Approval(_)) if plain => {
            decision_in(&message.text()).map(Verdict::Approval).ok_or_else(|| {
                "an approval is waiting, and the text is neither \"allow\" nor \"reject\"".into()
            })
        }
        (_, Ask::Questions { questions }) if plain && let [only] = questions.as_slice() => {
            Ok(Verdict::Answers { answers: vec![answer_from_text(only, message.text().trim())] })
        }
        _ => Err("the task is waiting for a reply to its request".to_owned()),
    };
    verdict.map_err(|problem| {
        A2aError::params(
            "message.parts",
            format!("{problem}; send one data part, {}", shape(request)),
        )
    })
}

pub fn answer_from_text(question: &Question, text: &str) -> Answer {
    let label = |text: &str| {
        let labels = || question.options.iter().map(|option| &option.label);
        let loosely = |label: &&String| label.to_lowercase() == text.trim().to_lowercase();
        labels().find(|label| *label == text).or_else(|| labels().find(loosely)).cloned()
    };
    let several =
        || text.split(',').map(label).collect::<Option<_>>().filter(|_| question.multi_select);
    let selected = label(text).map(|label| vec![label]).or_else(several);
    let custom = selected.is_none().then(|| text.to_owned());
    Answer { id: question.id.clone(), selected: selected.unwrap_or_default(), custom }
}

fn from_data(request: &Request, data: &Value) -> Result<Verdict, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct ApprovalReply {
        outcome: Decision,
        call_id: Option<String>,
    }
    #[derive(Deserialize)]
    struct QuestionReply {
        answers: Vec<Answer>,
    }
    fn typed<T: DeserializeOwned>(data: &Value) -> Result<T, String> {
        serde_path_to_error::deserialize(data).map_err(|error| error.to_string())
    }
    if data.get("requestId").and_then(Value::as_str) != Some(&request.request_id) {
        return Err("requestId is not that of the waiting request".to_owned());
    }
    match &request.ask {
        Ask::Approval(approval) => match typed(data)? {
            ApprovalReply { call_id, .. } if call_id.is_some() && call_id != approval.call_id => {
                Err("callId is not that of the waiting request".to_owned())
            }
            ApprovalReply { outcome, .. } => Ok(Verdict::Approval(outcome)),
        },
        Ask::Questions { questions } => {
            let QuestionReply { answers } = typed(data)?;
            questions.iter().try_for_each(|question| check_answer(question, &answers))?;
            if answers.len() != questions.len() {
                return Err("there must be one answer to each question, and no other".to_owned());
            }
            Ok(Verdict::Answers { answers })
        }
    }
}

fn check_answer(question: &Question, answers: &[Answer]) -> Result<(), String> {
    let id = &question.id;
    let has_text =
        |answer: &Answer| answer.custom.as_ref().is_some_and(|text| !text.trim().is_empty());
    let answer = answers
        .iter()
        .find(|answer| answer.id == *id && (!answer.selected.is_empty() || has_text(answer)))
        .ok_or_else(|| format!("the question {id:?} has no answer"))?;
    let is_option = |label: &&String| question.options.iter().any(|option| option.label == **label);
    if let Some(unknown) = answer.selected.iter().find(|label| !is_option(label)) {
        return Err(format!("{unknown:?} is not an option of the question {id:?}"));
    }
    if answer.selected.len() > 1 && !question.multi_select {
        return Err(format!("the question {id:?} takes one option"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(request: &Value, part: Part) -> Result<Value, String> {
        let request = serde_json::from_value(request.clone()).unwrap();
        let message = Message { parts: vec![part], ..Message::default() };
        read(&request, &message, Style::Standard)
            .map(|v| json!(v))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn only_a_bare_word_decides_an_approval() {
        let request = json!({"requestId": "r", "toolName": "bash"});
        assert_eq!(reply(&request, Part::text(" Allow.\n")).unwrap(), "allowed-once");
        assert_eq!(reply(&request, Part::text("REJECT")).unwrap(), "rejected");
        for unclear in ["don't allow", "allow?", "allow or reject", "yes, but only tmp"] {
            assert!(reply(&request, Part::text(unclear)).is_err(), "{unclear}");
        }
    }

    #[test]
    fn text_picks_options_or_stands_as_it_is() {
        let options = json!([{"label": "Red"}, {"label": "Blue"}]);
        let question = json!({"id": "q", "question": "?", "options": options, "multiSelect": true});
        let request = json!({"requestId": "r", "questions": [question]});
        let answer = |text| reply(&request, Part::text(text)).unwrap()["answers"][0].clone();
        assert_eq!(answer("blue, red"), json!({"id": "q", "selected": ["Blue", "Red"]}));
        assert_eq!(
            answer("red, mostly"),
            json!({"id": "q", "selected": [], "custom": "red, mostly"})
        );
    }

    #[test]
    fn markdown_shows_a_command_as_code() {
        let arguments = json!({"command": "rm */*.o\rls"});
        let asked = json!({"requestId": "r", "toolName": "bash", "reason": "a\n\n<!--", "arguments": arguments});
        assert_eq!(
            in_words(&Request::deserialize(asked).unwrap()),
            "The agent asks to run bash (a  <!--).\n\n    rm */*.o\n    ls\n\nReply \"allow\" or \"reject\"."
        );
    }

    #[test]
    fn several_questions_take_a_line_each() {
        let questions = json!([{"id": "a", "question": "?", "options": [{"label": "Red"}]}, {"id": "b", "question": "?"}]);
        let request =
            Request::deserialize(json!({"requestId": "r", "questions": questions})).unwrap();
        assert_eq!(
            json!(from_words(&request, "red\r\n\r\n soon \n"))["answers"],
            json!([{"id": "a", "selected": ["Red"]}, {"id": "b", "selected": [], "custom": "soon"}])
        );
        assert_eq!(from_words(&request, "red"), None);
    }

    #[test]
    fn answers_must_fit_their_questions() {
        let question =
            json!({"id": "q", "question": "?", "options": [{"label": "a"}, {"label": "b"}]});
        let request = json!({"requestId": "r", "questions": [question]});
        for (answers, problem) in [
            (json!([]), "has no answer"),
            (json!([{"id": "q", "custom": " "}]), "has no answer"),
            (json!([{"id": "q", "selected": ["c"]}]), "not an option"),
            (json!([{"id": "q", "selected": ["a", "b"]}]), "takes one option"),
            (json!([{"id": "q", "selected": ["a"]}, {"id": "z", "custom": "x"}]), "and no other"),
        ] {
            let error = reply(&request, Part::data(json!({"requestId": "r", "answers": answers})));
            assert!(error.unwrap_err().contains(problem), "{problem}");
        }
    }
}
