//! What the SDK calls for each request.

use std::sync::Arc;

use hyper::http::request::Parts;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use tokio_util::sync::CancellationToken;

use super::call::{Call, CallError};
use super::tools::{self, Tool};
use crate::services::agents::{Agents, RequestHead};
use crate::services::body_memory::Reservation;

#[derive(Clone)]
pub struct McpServer {
    pub agents: Arc<Agents>,
    pub stopping: CancellationToken,
}

impl ServerHandler for McpServer {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("dsh-relay", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let caller = head_of(&context)?.requester.caller;
        let agents: Vec<_> = self.agents.offered_to(&caller).map(|it| &*it.agent).collect();
        Ok(ListToolsResult::with_all_items(tools::describe(&agents)))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        mut context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let CallToolRequestParams { name, arguments, input_responses, request_state, .. } = request;
        let unknown =
            || ErrorData::invalid_params("the tools are ask, reply, wait and cancel", None);
        let tool = Tool::read(&name, arguments.unwrap_or_default()).ok_or_else(unknown)?;
        let parts = context.extensions.get_mut::<Parts>();
        let memory = parts
            .and_then(|it| it.extensions.remove::<Arc<Reservation>>())
            .and_then(Arc::into_inner);
        let call = Call::new(self, head_of(&context)?, &context);
        let (tool, inputs) = (tool.map(|it| (it, memory.unwrap_or_default())), input_responses);
        let calling = async { call.run(tool?, request_state, inputs.unwrap_or_default()).await };
        // A model reads the error of a tool, and not that of the protocol.
        let failure =
            |error: CallError| CallToolResult::error(vec![ContentBlock::text(error.to_string())]);
        Ok(calling.await.unwrap_or_else(|error| failure(error).into()))
    }
}

/// That of this request, since a session's token may have changed since it began.
fn head_of(context: &RequestContext<RoleServer>) -> Result<RequestHead, ErrorData> {
    let head = context.extensions.get::<Parts>().and_then(|it| it.extensions.get::<RequestHead>());
    let head =
        head.cloned().ok_or_else(|| ErrorData::internal_error("there is no caller", None))?;
    let traceparent = context.meta.get_traceparent().map(str::to_owned).or(head.traceparent);
    let baggage = context.meta.get_baggage().map_or(head.baggage, str::to_owned);
    Ok(RequestHead { traceparent, baggage, ..head })
}
