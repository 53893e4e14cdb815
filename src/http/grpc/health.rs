//! gRPC's health service, which says what `/readyz` does.

use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use crate::a2a::protobuf::SERVICE;
use crate::services::health::Health;

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Readiness {
    pub health: Health,
    pub stopping: CancellationToken,
}

impl Readiness {
    fn of(&self, service: &str) -> HealthCheckResponse {
        let status = match service {
            "" | SERVICE if self.health.readiness().is_ok() => ServingStatus::Serving,
            "" | SERVICE => ServingStatus::NotServing,
            _ => ServingStatus::ServiceUnknown,
        };
        HealthCheckResponse { status: status.into() }
    }
}

#[async_trait::async_trait]
impl health_server::Health for Readiness {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match self.of(&request.get_ref().service) {
            found if found.status() == ServingStatus::ServiceUnknown => {
                Err(Status::not_found(format!("the one service is {SERVICE}")))
            }
            found => Ok(Response::new(found)),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (readiness, service) = (self.clone(), request.into_inner().service);
        let changes = async_stream::stream! {
            loop {
                let told = readiness.of(&service);
                yield Ok(told);
                while readiness.of(&service) == told {
                    tokio::time::sleep(LOOK_EVERY).await;
                }
            }
        };
        Ok(Response::new(changes.take_until(self.stopping.clone().cancelled_owned()).boxed()))
    }
}
