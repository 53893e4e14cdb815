//! The caller that the claims of a verified OIDC token stand for.

use serde_json::{Map, Value};

use super::caller::Caller;
use crate::config::{OIDC_PREFIX, Oidc, Role, RoleMapping};
use crate::ids::CallerId;

/// OpenID Connect's limit for `sub`.
const MAX_NAME_BYTES: usize = 255;

pub type Claims = Map<String, Value>;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoCaller {
    #[error(
        "the token has no claim {0:?} of 1 to {MAX_NAME_BYTES} plain characters (auth.oidc.name_claim)"
    )]
    Name(String),
    #[error("the token's email is not verified")]
    Unverified,
    #[error("no entry of auth.oidc.roles fits this token's claims")]
    Role(CallerId),
}

pub fn caller_of(claims: &Claims, oidc: &Oidc) -> Result<Caller, NoCaller> {
    let is_name = |name: &&str| {
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control)
    };
    let name = claim(claims, &oidc.name_claim).and_then(Value::as_str).filter(is_name);
    let name = name.ok_or_else(|| NoCaller::Name(oidc.name_claim.clone()))?;
    // Some issuers let people type in any address, and so take another's name.
    if oidc.name_claim == "email" && holds(claims, "email_verified", "false") {
        return Err(NoCaller::Unverified);
    }
    let id = CallerId::Named(format!("{OIDC_PREFIX}{name}").into());
    let fits = |it: &&RoleMapping| it.claim.is_empty() || holds(claims, &it.claim, &it.value);
    let with_role = |role| oidc.roles.iter().filter(fits).filter(move |it| it.role == role);
    let has = |role: &Role| with_role(*role).next().is_some();
    match [Role::Admin, Role::Client, Role::Webhook].into_iter().find(has) {
        Some(role) => {
            let lists: Option<Vec<_>> = with_role(role).map(|it| it.agents.clone()).collect();
            Ok(Caller { agents: lists.map(|lists| lists.concat()), ..Caller::new(id, role) })
        }
        None if oidc.roles.is_empty() => Ok(Caller::new(id, Role::Client)),
        None => Err(NoCaller::Role(id)),
    }
}

/// A name with dots is a claim of that name, or else a path into one.
fn claim<'a>(claims: &'a Claims, name: &str) -> Option<&'a Value> {
    claims.get(name).or_else(|| {
        let mut path = name.split('.');
        let first = claims.get(path.next()?)?;
        path.try_fold(first, |value, key| value.get(key))
    })
}

fn holds(claims: &Claims, name: &str, wanted: &str) -> bool {
    match claim(claims, name) {
        Some(Value::String(list)) if matches!(name, "scope" | "scp") => {
            list.split(' ').any(|it| it == wanted)
        }
        Some(Value::String(text)) => text == wanted,
        Some(Value::Array(items)) => items.iter().any(|item| item == wanted),
        Some(Value::Bool(flag)) => wanted.parse() == Ok(*flag),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn caller(settings: &str, claims: Value) -> Result<Caller, NoCaller> {
        caller_of(claims.as_object().unwrap(), &toml::from_str(settings).unwrap())
    }

    #[test]
    fn the_highest_role_wins_and_agents_add_up() {
        let roles = "roles = [
            { claim = 'groups', value = 'web', agents = ['a'] },
            { claim = 'scope', value = 'review', agents = ['b'] },
            { claim = 'https://x.example/team', value = 'all staff' },
            { claim = 'realm.roles', value = 'ops', role = 'admin' },
        ]";
        let grant = |mut claims: Value| {
            claims["sub"] = "ann".into();
            caller(roles, claims).map(|caller| json!([caller.role, caller.agents]))
        };
        let both = json!({ "groups": ["x", "web"], "scope": "openid review" });
        assert_eq!(grant(both).unwrap(), json!(["client", ["a", "b"]]));
        let everything = json!({ "groups": "web", "https://x.example/team": "all staff" });
        assert_eq!(grant(everything).unwrap(), json!(["client", null]));
        let admin = json!({ "groups": ["web"], "realm": { "roles": ["ops"] } });
        assert_eq!(grant(admin).unwrap(), json!(["admin", null]));
        let near = json!({ "groups": "the web", "scope": "reviewer", "realm": "ops" });
        assert!(matches!(grant(near), Err(NoCaller::Role(_))));
    }

    #[test]
    fn the_name_is_plain_text_that_the_issuer_vouches_for() {
        assert_eq!(caller("", json!({ "sub": "ann" })).unwrap().id.as_stored(), "oidc:ann");
        for sub in [json!(""), json!("a\nb"), json!(7), json!("x".repeat(256))] {
            assert_eq!(caller("", json!({ "sub": sub })), Err(NoCaller::Name("sub".into())));
        }
        let by_email = |flag| {
            caller("name_claim = 'email'", json!({ "email": "a@b", "email_verified": flag }))
        };
        assert_eq!((by_email(true).is_ok(), by_email(false)), (true, Err(NoCaller::Unverified)));
    }
}
