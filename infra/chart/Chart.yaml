apiVersion: v2
name: spendbus
description: USD budgets for AI agents, event-sourced on NATS
version: 0.1.0
appVersion: "0.1.0"
