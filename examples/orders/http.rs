//! The routes, and which error is which status.

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use dlock_runtime::LockError;
use serde::Deserialize;

use crate::shop::{Error, Order, Shop};

pub fn routes(shop: Shop) -> Router {
    Router::new()
        .route("/orders", post(place))
        .route("/orders/{id}", get(show))
        .route("/orders/{id}/ship", post(ship))
        .route("/ready", get(ready))
        .with_state(shop)
}

#[derive(Deserialize)]
struct NewOrder {
    item: String,
}

async fn place(State(shop): State<Shop>, Json(new): Json<NewOrder>) -> Result<Response, Error> {
    Ok((StatusCode::CREATED, Json(shop.place(&new.item).await?)).into_response())
}

async fn show(State(shop): State<Shop>, Path(id): Path<i64>) -> Result<Json<Order>, Error> {
    shop.order(id).await.map(Json)
}

/// axum drops a handler whose client has gone, which would stop the work between booking a parcel
/// and recording it. The whole locked call therefore gets a task of its own.
async fn ship(State(shop): State<Shop>, Path(id): Path<i64>) -> Result<Json<Order>, Error> {
    let work = tokio::spawn(async move { shop.ship(id).await });
    work.await.expect("shipping does not panic").map(Json)
}

async fn ready() -> Result<(), Error> {
    Ok(dlock_runtime::registry()?.health().await?)
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        // The details name hosts and processes, so they go to the log and not to the client.
        eprintln!("{self:?}");
        match self {
            Self::NoSuchOrder => (StatusCode::NOT_FOUND, "there is no such order\n"),
            Self::Lock(error @ LockError::Busy { .. }) if error.safe_to_retry() => {
                (StatusCode::CONFLICT, "the order is being shipped\n")
            }
            Self::Lock(error) if error.safe_to_retry() => {
                (StatusCode::SERVICE_UNAVAILABLE, "nothing was done; try again\n")
            }
            Self::Lock(_) | Self::Database(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "that failed; check the order\n")
            }
        }
        .into_response()
    }
}
