//! Creates the target that a job configures.

use super::target::Target;
use super::{command, dynamodb, http, mysql};
use crate::config::{self, Job};
use crate::error::{Result, WarningSink};

pub fn open_target(job: &Job, warnings: &WarningSink) -> Result<Box<dyn Target>> {
    match &job.target {
        config::TargetConfig::Http(config) => Ok(Box::new(http::HttpTarget::new(config))),
        config::TargetConfig::Mysql(config) => Ok(Box::new(mysql::MysqlTarget::new(config, job, warnings.clone()))),
        config::TargetConfig::Command(config) => Ok(Box::new(command::CommandTarget::start(config)?)),
        config::TargetConfig::DynamoDb(config) => Ok(Box::new(dynamodb::DynamoDbTarget::new(config, job))),
    }
}
