pub(crate) mod rollouts;
