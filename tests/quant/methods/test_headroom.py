import numpy as np

from testkit.builder import Builder
from testkit.jobs import convert, normal_data


def test_small_tensors_from_few_samples_leave_room_for_new_ones(tmp_path):
    gains = []
    for seed in range(6):
        net = Builder(seed)
        model = net.model(net.dense(net.dense(net.input([1, 4]), 4), 4))
        data, unseen = normal_data(model, 30, seed), normal_data(model, 300, seed + 100)
        roomy = convert(tmp_path, model, data, scheme="w8a8")
        tight = convert(tmp_path, model, data, scheme="w8a8", activations={"method": "min-max"})
        gains.append(roomy.sqnr_db(unseen) - tight.sqnr_db(unseen))
    assert min(gains) > -6  # where the samples happened to cover all, room only costs
    assert np.mean(gains) > 4
