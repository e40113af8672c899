// The default hierarchy of orl, tuned by hand. Perseverance is looked up by the trials since a deck was last chosen,
// frequencies are kept already weighted, and each update is one fused step.
data {
  int P;
  int T;
  array[P, T] int deck;
  array[P, T] real net;           // gain less loss, over 100
  array[P, T, 4] int lag;         // trials since the deck was chosen, or T + 1 if it never was
  vector[5] low;                  // the two learning rates, the decay, and the weights of frequency and perseverance
  vector[5] high;
  vector[5] prior_mean;
  vector[5] prior_sd;
  vector[5] spread_scale;
}
transformed data {
  vector[T] steps = -log(3) * linspaced_vector(T, 1, T);
}
parameters {
  vector<lower=low, upper=high>[5] median;
  vector<lower=0>[5] spread;
  array[P] vector[5] z;
}
model {
  vector[5] centre = logit((median - low) ./ (high - low));
  median ~ normal(prior_mean, prior_sd);
  spread ~ normal(0, spread_scale);
  for (p in 1:P) {
    vector[5] x = low + (high - low) .* inv_logit(centre + spread .* z[p]);
    vector[T + 1] pull = append_row(x[5] * exp(x[3] * steps), 0);
    // By the sign of the card: a loss, nothing, a gain.
    array[3] real rate = {x[2], x[1], x[1]};
    array[3] real own_kept = {1 - x[2], 1 - x[1], 1 - x[1]};
    array[3] real other_kept = {own_kept[2], own_kept[1], own_kept[1]};
    array[3] real own_step = {-x[2] * x[4], 0, x[1] * x[4]};
    array[3] real other_step = {x[1] * x[4] / 3, 0, -x[2] * x[4] / 3};
    array[4] real value = rep_array(0.0, 4);
    array[4] real frequency = rep_array(0.0, 4);
    vector[4] logits;
    vector[T] chosen;
    vector[T] totals;
    z[p] ~ std_normal();
    for (t in 1:T) {
      int a = deck[p, t];
      int s = 2 + (net[p, t] > 0) - (net[p, t] < 0);
      for (j in 1:4) {
        logits[j] = value[j] + frequency[j] + pull[lag[p, t, j]];
        frequency[j] = j == a ? fma(own_kept[s], frequency[j], own_step[s]) : fma(other_kept[s], frequency[j], other_step[s]);
      }
      chosen[t] = logits[a];
      totals[t] = log_sum_exp(logits);
      value[a] = fma(rate[s], net[p, t] - value[a], value[a]);
    }
    target += sum(chosen) - sum(totals);
  }
}
