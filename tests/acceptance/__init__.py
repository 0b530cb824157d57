"""What users of ActiveMQ Classic rely on over STOMP, as black-box tests."""
