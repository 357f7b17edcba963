//! Images.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_control::BuiltIn;
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    pub name: String,
    /// `built-in`, `archive`, or the reference that it was pulled from.
    pub source: String,
    /// Who runs commands, and where, unless they ask otherwise.
    pub user: String,
    pub cwd: String,
    /// The least disk that holds it. Null for a built-in image, as is `createdAt`.
    pub size_bytes: Option<u64>,
    pub created_at: Option<Timestamp>,
}

impl From<slipway_control::Image> for Image {
    fn from(image: slipway_control::Image) -> Self {
        Self {
            name: image.name,
            source: image.source,
            user: image.defaults.user,
            cwd: image.defaults.cwd,
            size_bytes: Some(image.root.size()),
            created_at: Some(image.created_at),
        }
    }
}

impl From<BuiltIn> for Image {
    fn from(image: BuiltIn) -> Self {
        let (name, defaults) = (image.name().into(), image.defaults());
        let (user, cwd) = (defaults.user, defaults.cwd);
        Self { name, source: "built-in".into(), user, cwd, size_bytes: None, created_at: None }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ImageList {
    pub images: Vec<Image>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OneImage {
    pub image: Image,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PullRequest {
    /// `[HOST[:PORT]/]NAME[:TAG][@DIGEST]`
    pub reference: String,
    /// Used for this pull, and not kept.
    pub credentials: Option<RegistryCredentials>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RegistryCredentials {
    pub username: String,
    pub password: String,
}
