//! The entries of dsh's `web` profile that a sandboxed worker, or one of `[[agents]]`, starts without. Nobody can open its UI.

use crate::config::Agent;

const UI: &str = "
    ui-open-in-app ui-settings-account ui-theme ui-shortcuts ui-layout ui-renderer
    ui-session ui-sidebar ui-sidebar-right ui-sidebar-documentpreview ui-sidebar-browser
    ui-sidebar-terminal ui-sidebar-files ui-settings ui-settings-general ui-settings-models
    ui-plugin-manager ui-settings-plugin-inventory ui-conversation ui-approval ui-chat
    ui-brand-official ui-attachment ui-tool ui-cordis ui-deliverables ui-workspace
    ui-workflow-run ui-input-trigger ui-commands ui-skill ui-subagent ui-reference
    ui-secret-mask ui-jobs ui-schedule ui-goal ui-message-feedback ui-model-selection
    ui-deepseek-model-label-1017 ui-permission ui-agent-preset ui-settings-session-log
    ui-settings-plugins ui-settings-shell ui-settings-agent-loop ui-settings-subagent
    ui-settings-web-search ui-plan ui-user-questions ui-trajectory";

/// What only the UI calls, and what dsh has for its own development and telemetry.
const SERVICES: &str = "
    office-to-pdf open-in-app directory-picker terminal-controller account-controller
    settings-controller workspace-controller plugin-inventory client-hmr
    cordis-client-runner locale shortcuts resources message-feedback session-log-download
    hmr plugin-manager session-telemetry-otel otel harness-dev-context config-editor
    settings workspace-changes";

/// The preset `cordis` works on dsh's plugins, the UI's among them, so it keeps everything.
pub fn is_lean(agent: &Agent) -> bool {
    (agent.is_sandboxed() || !agent.id.is_default()) && agent.preset != "cordis"
}

pub fn left_out(agent: &Agent) -> impl Iterator<Item = &'static str> {
    let is_lean = is_lean(agent);
    [UI, SERVICES].into_iter().flat_map(str::split_whitespace).filter(move |_| is_lean)
}
