//! Rules on tokens, OIDC and budgets.

use std::collections::HashSet;

use sha2::{Digest, Sha256};

use super::check::{is_sendable, require, web_url};
use super::{Agent, Budget, Config, ConfigError, OIDC_PREFIX, Oidc, Role, RoleMapping, Token};
use crate::dsh::DEFAULT_MODEL;
use crate::ids::AgentId;
use crate::net::is_tamper_proof;

impl Config {
    pub(super) fn check_auth(&self) -> Result<(), ConfigError> {
        let mut seen = HashSet::new();
        for (index, token) in self.auth.tokens.iter().enumerate() {
            let place = format!("auth.tokens[{index}]");
            self.check_token(&place, token)?;
            let rule = "is the same as an earlier token";
            require(seen.insert(token.digest()), &format!("{place}.token"), rule)?;
        }
        self.check_oidc()
    }

    fn check_token(&self, place: &str, entry: &Token) -> Result<(), ConfigError> {
        let key = |field| format!("{place}.{field}");
        require(!entry.name.trim().is_empty(), &key("name"), "must not be empty")?;
        let is_reserved = entry.name == "unknown" && self.tasks.store.is_remote();
        require(!is_reserved, &key("name"), "\"unknown\" names the plugin's records in the store")?;
        let is_reserved = entry.name.starts_with(OIDC_PREFIX) && self.auth.oidc.is_on();
        require(!is_reserved, &key("name"), "must not begin with \"oidc:\", as OIDC callers do")?;
        if entry.token_sha256.is_empty() {
            let rule = "must be ASCII without spaces, and not empty; or set token_sha256";
            require(
                !entry.token.is_empty() && is_sendable(entry.token.expose()),
                &key("token"),
                rule,
            )?;
        } else {
            require(
                entry.token.is_empty(),
                &key("token"),
                "cannot be set together with token_sha256",
            )?;
            let rule = "must be 64 hex digits, as dsh-relay token prints them";
            require(entry.digest().is_some(), &key("token_sha256"), rule)?;
            let of_nothing = Some(Sha256::digest("").into());
            require(
                entry.digest() != of_nothing,
                &key("token_sha256"),
                "is that of an empty text",
            )?;
        }
        let agents = entry.agents.as_deref();
        self.check_agent_list(&key("agents"), entry.role, agents)?;
        self.check_budget(&key("budget"), &entry.budget, |agent| includes(agents, agent))
    }

    fn check_oidc(&self) -> Result<(), ConfigError> {
        let oidc = &self.auth.oidc;
        if !oidc.is_on() {
            let rule = "must be set, as the rest of [auth.oidc] is";
            return require(*oidc == Oidc::default(), "auth.oidc.issuer", rule);
        }
        let issuer = web_url("auth.oidc.issuer", &oidc.issuer)?;
        require(
            is_tamper_proof(&issuer),
            "auth.oidc.issuer",
            "must be https, unless it is on loopback",
        )?;
        let rule = "must be set, or tokens that were made for other services would be taken";
        require(!oidc.audience.is_empty(), "auth.oidc.audience", rule)?;
        require(!oidc.name_claim.is_empty(), "auth.oidc.name_claim", "must not be empty")?;
        for (index, RoleMapping { claim, value, role, agents }) in oidc.roles.iter().enumerate() {
            let place = format!("auth.oidc.roles[{index}]");
            require(
                claim.is_empty() == value.is_empty(),
                &place,
                "needs both claim and value, or neither",
            )?;
            self.check_agent_list(&format!("{place}.agents"), *role, agents.as_deref())?;
        }
        let is_offered = |agent: &Agent| {
            [Role::Client, Role::Admin].into_iter().any(|role| oidc.offers(&agent.id, role))
        };
        for agent in self.running_agents().filter(|agent| is_offered(agent)) {
            let problem = format!(
                "the agent {} has no sandbox, so whoever signs in gets a shell as the relay's user; set its \
                 sandbox.enabled = true, or auth.oidc.allow_unsandboxed = true",
                agent.id
            );
            require(agent.is_sandboxed() || oidc.allow_unsandboxed, "auth.oidc", &problem)?;
        }
        self.check_budget("auth.oidc.budget", &oidc.budget, is_offered)?;
        oidc.budgets.iter().try_for_each(|(name, budget)| {
            self.check_budget(&format!("auth.oidc.budgets.{name:?}"), budget, is_offered)
        })
    }

    fn check_agent_list(
        &self,
        key: &str,
        role: Role,
        ids: Option<&[AgentId]>,
    ) -> Result<(), ConfigError> {
        let Some(ids) = ids else { return Ok(()) };
        require(role == Role::Client, key, "is for the role client; an admin has every agent")?;
        require(!ids.is_empty(), key, "must name an agent; leave it out for all")?;
        ids.iter().try_for_each(|id| {
            let exists = id.is_default() || self.agents.iter().any(|agent| agent.id == *id);
            require(exists, key, &format!("there is no agent {:?}", id.as_str()))
        })
    }

    /// A budget that cannot be kept is refused, so that nobody relies on it.
    fn check_budget(
        &self,
        key: &str,
        budget: &Budget,
        may_use: impl Fn(&Agent) -> bool,
    ) -> Result<(), ConfigError> {
        let dollars_key = format!("{key}.usd_per_month");
        let is_amount = budget.usd_per_month.is_none_or(|usd| usd.is_finite() && usd >= 0.0);
        require(is_amount, &dollars_key, "must not be negative")?;
        for agent in self.running_agents().filter(|agent| budget.is_set() && may_use(agent)) {
            let id = &agent.id;
            let rule = "needs a dsh that the relay launches, and dsh.url attaches to a running one";
            require(!id.is_default() || self.dsh.url.is_empty(), key, rule)?;
            let rule = format!(
                "needs dsh.follow, or a sandbox for the agent {id}, so that subagents are counted"
            );
            require(self.dsh.follow || agent.is_sandboxed(), key, &rule)?;
            let model = if agent.model.is_empty() { DEFAULT_MODEL } else { &agent.model };
            let rule =
                format!("the model of the agent {id} has no price; add [traces.prices.{model:?}]");
            let is_priced = self.traces.prices.contains_key(model);
            require(is_priced || budget.usd_per_month.is_none(), &dollars_key, &rule)?;
        }
        Ok(())
    }

    fn running_agents(&self) -> impl Iterator<Item = &Agent> {
        [&self.agent].into_iter().chain(&self.agents).filter(|_| self.dsh.enabled)
    }
}

fn includes(ids: Option<&[AgentId]>, agent: &Agent) -> bool {
    ids.is_none_or(|ids| ids.contains(&agent.id))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::ids::CallerId;

    const OIDC: &str = "[auth.oidc]\nissuer = 'https://id.example'\naudience = 'relay'\n";
    const BOXED: &str = "agent.sandbox.enabled = true\n";

    fn checked(file: &str) -> Result<Config, ConfigError> {
        let config = crate::config::load::parse(Path::new("c"), file.as_bytes(), [])?;
        config.check_auth().map(|()| config)
    }

    fn token(keys: &str) -> String {
        format!("[[auth.tokens]]\nname = 'a'\ntoken = '98765'\n{keys}\n")
    }

    #[test]
    fn each_mistake_is_named_and_no_secret_is_repeated() {
        let hashed = |hash: &str| format!("[[auth.tokens]]\nname = 'b'\ntoken_sha256 = '{hash}'\n");
        let same = hex::encode(checked(&token("")).unwrap().auth.tokens[0].digest().unwrap());
        let daily = token("budget.tokens_per_day = 1");
        for (file, named) in [
            ("[[auth.tokens]]\nname = 'a'".to_owned(), "or set token_sha256"),
            (hashed("98765"), "64 hex digits"),
            (hashed(&hex::encode(Sha256::digest(""))), "that of an empty text"),
            (token("") + &hashed(&same.to_uppercase()), "auth.tokens[1].token: is the same"),
            (token(&format!("token_sha256 = '{same}'")), "together with token_sha256"),
            (token("expires = 'soon'"), "auth.tokens[0].expires: expected a date"),
            (token("agents = ['other']"), "there is no agent \"other\""),
            (token("agents = []"), "must name an agent"),
            (token("agents = ['default']\nrole = 'admin'"), "an admin has every agent"),
            (token("limits.running_tasks = 0"), "limits.running_tasks"),
            (token("budget.tokens_per_day = -1"), "budget.tokens_per_day"),
            (token("budget.usd_per_month = nan"), "must not be negative"),
            (token("budget.usd_per_month = 5"), "add [traces.prices.\"deepseek-flash\"]"),
            (format!("dsh.url = 'http://127.0.0.1'\n{daily}"), "a dsh that the relay launches"),
            (format!("dsh.follow = false\n{daily}"), "needs dsh.follow"),
            ("auth.oidc.audience = 'relay'".to_owned(), "auth.oidc.issuer: must be set"),
            (OIDC.replace("https", "http"), "must be https"),
            (OIDC.replace("'relay'", "''"), "auth.oidc.audience"),
            (OIDC.to_owned(), "the agent default has no sandbox"),
            (format!("{BOXED}{OIDC}roles = [{{ claim = 'groups' }}]"), "both claim and value"),
            (
                format!("{BOXED}{OIDC}budgets.ann.usd_per_month = 1"),
                "budgets.\"ann\".usd_per_month",
            ),
            (
                format!("{BOXED}{OIDC}{}", token("").replace("'a'", "'oidc:a'")),
                "must not begin with",
            ),
        ] {
            let error = checked(&file).unwrap_err().to_string();
            assert!(error.contains(named) && !error.contains("98765"), "{file}: {error}");
        }
    }

    #[test]
    fn only_the_agents_that_a_caller_may_use_need_a_price_and_a_sandbox() {
        let priced =
            "[[agents]]\nid = 'a'\nmodel = 'm'\n[traces.prices.m]\ninput = 1\noutput = 2\n";
        let (roles, dollars) = ("roles = [{ agents = ['a'] }]", "budget.usd_per_month = 5");
        let token = token(&format!("agents = ['a']\n{dollars}"));
        assert!(checked(&format!("{priced}{token}{OIDC}{roles}\n{dollars}")).is_ok());
    }

    #[test]
    fn a_time_reads_the_same_in_each_form() {
        for time in
            ["2027-03-01", "'2027-03-01'", "2027-03-01T00:00:00", "2027-03-01T01:00:00+01:00"]
        {
            let expires =
                checked(&token(&format!("expires = {time}"))).unwrap().auth.tokens[0].expires;
            assert_eq!(expires.unwrap().to_string(), "2027-03-01T00:00:00.000Z", "{time}");
        }
    }

    #[test]
    fn a_name_has_the_lowest_budget_of_its_tokens_and_an_oidc_caller_its_own_or_the_default() {
        let second =
            token("budget = { tokens_per_day = 5, tokens_per_task = 3 }").replace("98765", "x");
        let budgets = "budget.tokens_per_day = 1\nbudgets.ann.tokens_per_day = 2\n";
        let file = format!("{BOXED}{OIDC}{budgets}{}{second}", token("budget.tokens_per_day = 4"));
        let auth = checked(&file).unwrap().auth;
        let of = |name| auth.budget_of(&CallerId::from_stored(name));
        let daily = ["a", "oidc:ann", "oidc:bob", "ann"]
            .map(|name| of(name).and_then(|it| it.tokens_per_day));
        assert_eq!(daily, [Some(4), Some(2), Some(1), None]);
        assert_eq!(of("a").unwrap().tokens_per_task, Some(3));
    }
}
