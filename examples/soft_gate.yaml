extends: debug
loss:
  policy: soft_gate.py:soft_gate
  kwargs: {tau_positive: 1.0, tau_negative: 1.05}
