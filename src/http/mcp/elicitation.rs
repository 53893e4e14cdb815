//! An approval or a question as a form for the user, and the filled form as a verdict.

use rmcp::model::{ElicitRequestParams, ElicitResult, ElicitationAction};
use serde_json::{Map, Value, json};

use crate::domain::task::reply;
use crate::dsh::request::{Answer, Ask, Question, Request, Verdict};

const DECISION: &str = "decision";

pub fn form(request: &Request) -> Option<ElicitRequestParams> {
    let (mut properties, mut required) = (Map::new(), Vec::new());
    match &request.ask {
        Ask::Approval(_) => {
            let choice =
                json!({ "type": "string", "title": "Decision", "enum": ["allow", "reject"] });
            properties.insert(DECISION.to_owned(), choice);
            required.push(DECISION);
        }
        Ask::Questions { questions } => {
            for question in questions {
                properties.extend(fields(question));
                required.extend(question.options.is_empty().then_some(question.id.as_str()));
            }
        }
    }
    let schema = json!({ "type": "object", "properties": properties, "required": required });
    Some(ElicitRequestParams::FormElicitationParams {
        meta: None,
        message: reply::subject(request),
        requested_schema: serde_json::from_value(schema).ok()?,
    })
}

/// One with options has a second field, for the user's own words.
fn fields(question: &Question) -> Vec<(String, Value)> {
    let title = question.header.as_ref().unwrap_or(&question.question);
    let labels: Vec<_> = question.options.iter().map(|option| &option.label).collect();
    let field = match question.multi_select {
        _ if labels.is_empty() => {
            return vec![(question.id.clone(), json!({ "type": "string", "title": title }))];
        }
        true => {
            json!({ "type": "array", "title": title, "items": { "type": "string", "enum": labels } })
        }
        false => json!({ "type": "string", "title": title, "enum": labels }),
    };
    let other = json!({ "type": "string", "title": "Or in your own words" });
    vec![(question.id.clone(), field), (other_field(question), other)]
}

fn other_field(question: &Question) -> String {
    format!("{}_other", question.id)
}

/// `None` if the user has dismissed the form, or left out an answer.
pub fn verdict(request: &Request, input: ElicitResult) -> Option<Verdict> {
    let content = match input.action {
        ElicitationAction::Accept => input.content?,
        ElicitationAction::Decline => return Some(reply::decline(request)),
        _ => return None,
    };
    let Ask::Questions { questions } = &request.ask else {
        return reply::decision_in(content[DECISION].as_str()?).map(Verdict::Approval);
    };
    let answers = questions.iter().map(|question| answer(question, &content));
    Some(Verdict::Answers { answers: answers.collect::<Option<_>>()? })
}

fn answer(question: &Question, content: &Value) -> Option<Answer> {
    let words = |key: &str| content[key].as_str().map(str::trim).filter(|it| !it.is_empty());
    let mut answer = match words(&question.id) {
        Some(text) => reply::answer_from_text(question, text),
        None => {
            let selected =
                serde_json::from_value(content[&question.id].clone()).unwrap_or_default();
            Answer { id: question.id.clone(), selected, custom: None }
        }
    };
    answer.custom = answer.custom.or(words(&other_field(question)).map(str::to_owned));
    (answer.custom.is_some() || !answer.selected.is_empty()).then_some(answer)
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[test]
    fn each_kind_of_question_has_its_field_and_must_be_answered() {
        let options = json!([{"label": "a"}, {"label": "b"}]);
        let questions = json!([
            {"id": "one", "question": "?", "options": options},
            {"id": "many", "question": "?", "options": options, "multiSelect": true},
            {"id": "free", "question": "?"},
        ]);
        let request =
            Request::deserialize(json!({"requestId": "r", "questions": questions})).unwrap();
        let schema = json!(form(&request).unwrap())["requestedSchema"].take();
        assert_eq!(schema["properties"]["one"]["enum"], json!(["a", "b"]));
        assert_eq!(schema["properties"]["many"]["items"]["enum"], json!(["a", "b"]));
        assert_eq!(schema["required"], json!(["free"]));

        let filled = |content| {
            let input = ElicitResult::deserialize(json!({"action": "accept", "content": content}));
            json!(verdict(&request, input.unwrap()))
        };
        let answers = json!([
            {"id": "one", "selected": [], "custom": "neither"},
            {"id": "many", "selected": ["a", "b"]},
            {"id": "free", "selected": [], "custom": "text"},
        ]);
        assert_eq!(
            filled(json!({"one_other": "neither", "many": ["a", "b"], "free": "text"}))["answers"],
            answers
        );
        assert_eq!(filled(json!({"one": "a", "many": [], "free": "text"})), Value::Null);
    }
}
